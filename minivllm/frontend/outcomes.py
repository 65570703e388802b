"""Count, log and trace how requests went, as their clients saw it."""

import time
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, get_args

from minivllm.api.results import usage
from minivllm.errors import RequestError
from minivllm.frontend.reply import Reply
from minivllm.utils.histogram import COUNTS, SECONDS, Histogram
from minivllm.utils.logs import log
from minivllm.wire.messages import Admin, Chat, FinishReason, Request

if TYPE_CHECKING:
    from minivllm.tracing.spans import Spans

# These codes and every finish reason are counted from 0, so that an alert sees their first rise.
BUSY = ("overloaded", "queue_timeout", "no_worker")
FAULTS = ("request_failed", "out_of_memory", "internal_error")

SAMPLING = ("temperature", "top_k", "top_p", "presence_penalty", "frequency_penalty")  # in spans
# The parts of a request's line in the text log, by the field that each needs.
WHO = {"request_id": "{request_id}", "model": "to {model}", "key": "by {key}"}
HOW = {
    "reason": "{reason}",
    "error": "{error}",
    "prompt_tokens": "{prompt_tokens} in ({cached_tokens} cached), {completion_tokens} out",
    "first_token_ms": "first token {first_token_ms} ms",
    "tokens_per_s": "{tokens_per_s} tokens/s",
    "total_ms": "total {total_ms} ms",
    "trace_id": "trace_id={trace_id}",
}


class Outcomes:
    def __init__(self, spans: "Spans | None") -> None:
        self.first_token, self.gap, self.total = (Histogram(SECONDS) for _ in range(3))
        self.prompt_size = Histogram(COUNTS)
        self.reply_size = Histogram(COUNTS)
        self.prompt_tokens = self.generated_tokens = 0
        self.reasons = Counter(dict.fromkeys(get_args(FinishReason), 0))
        self.errors = Counter(dict.fromkeys(BUSY + FAULTS, 0))
        self._spans = spans

    def refuse(self, error: RequestError, request_id: str | None = None) -> None:
        """Count a request that never reached the ring. Overload is not logged, to keep it cheap."""
        self.errors[error.code] += 1
        if error.code != "overloaded":
            fields = {"request_id": request_id, "reason": error.code, "error": str(error)}
            log.info("request", **fields, sentence=_sentence(fields))

    def begin(self, reply: Reply, route: str, headers: Mapping[str, str]) -> None:
        if self._spans and isinstance(reply.request, Request):
            reply.span, reply.request.trace = self._spans.begin_request(route, headers)

    def token(self, reply: Reply, choice: int, now: float) -> None:
        self.generated_tokens += 1
        if (before := reply.token_at.get(choice)) is not None:
            self.gap.observe(now - before)
        elif reply.first_token_at is None:
            reply.first_token_at = now
            self.first_token.observe(now - reply.arrived)
        reply.token_at[choice] = now

    def end(self, reply: Reply, model: str, now: float) -> None:
        fields = _describe(reply, now)
        if not isinstance(reply.request, Admin):
            fields["model"] = model
        if reply.caller.name:
            fields["key"] = reply.caller.name
        if reply.error:
            self.errors[reply.error.code] += 1
        elif reply.finishes:
            self.reasons.update(finish.reason for finish in reply.finishes.values())
            self.total.observe(now - reply.arrived)
            self.prompt_size.observe(fields["prompt_tokens"])
            self.reply_size.observe(fields["completion_tokens"])
        if self._spans and isinstance(reply.request, Request):
            if parent := reply.request.trace:
                fields["trace_id"] = parent.split("-")[1]
            if parent and reply.first_token_at is not None:
                end = time.time()
                self._spans.add(parent, "stream", end - (now - reply.first_token_at), end)
            ours = reply.error and reply.error.status >= 500
            fault = fields["reason"] if ours or fields.get("reason") == "queue_timeout" else None
            attributes = _asked(reply.request, model) | _attributes(reply, model, fields)
            self._spans.end_request(reply.span, attributes, fault)
        log.info("request", **fields, sentence=_sentence(fields))


def _describe(reply: Reply, now: float) -> dict[str, Any]:
    fields: dict[str, Any] = {"request_id": reply.request.id}
    if reply.error:
        fields |= {"reason": reply.error.code, "error": str(reply.error)}
    elif reply.finishes:
        used = usage(reply.finishes, reply.n)
        fields["reason"] = ",".join(sorted({each.reason for each in reply.finishes.values()}))
        fields["prompt_tokens"] = used["prompt_tokens"]
        fields["completion_tokens"] = used["completion_tokens"]
        fields |= used["prompt_tokens_details"]
    if reply.first_token_at is not None:
        fields["first_token_ms"] = round(1000 * (reply.first_token_at - reply.arrived))
        later = fields.get("completion_tokens", 0) - len(reply.token_at)  # after each one's first
        if later > 0 and (seconds := max(reply.token_at.values()) - reply.first_token_at):
            fields["tokens_per_s"] = round(later / seconds, 1)
    return fields | {"total_ms": round(1000 * (now - reply.arrived))}


def _sentence(fields: dict[str, Any]) -> str:
    def present(parts: dict[str, str]) -> list[str]:
        return [
            text.format(**fields) for name, text in parts.items() if fields.get(name) is not None
        ]

    return f"{' '.join(['request', *present(WHO)])}: {', '.join(present(HOW))}"


def _asked(request: Request, model: str) -> dict[str, Any]:
    """Describe a request by OpenTelemetry's names. No user's text goes to a collector."""
    operation = "chat" if isinstance(request.prompts[0], Chat) else "text_completion"
    found: dict[str, Any] = {
        "gen_ai.operation.name": "embeddings" if request.pooling else operation,
        "gen_ai.provider.name": "minivllm",
        "gen_ai.request.model": model,
    }
    if not request.pooling:
        found |= {f"gen_ai.request.{name}": getattr(request.sampling, name) for name in SAMPLING}
        found["gen_ai.request.seed"] = (request.sampling.seed + 2**63) % 2**64 - 2**63  # an int64
        found["gen_ai.request.max_tokens"] = request.max_tokens
        found["gen_ai.request.choice.count"] = request.n
        as_json = request.schema and request.schema.syntax == "json"
        found["gen_ai.output.type"] = "json" if as_json else "text"
    return {name: value for name, value in found.items() if value is not None}


def _attributes(reply: Reply, model: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Describe how a request ended, likewise."""
    found = {"gen_ai.response.model": model, "gen_ai.response.id": reply.request.id}
    if reply.error:
        return found | {"error.type": reply.error.code}
    return found | {
        "gen_ai.response.finish_reasons": fields["reason"].split(","),
        "gen_ai.usage.input_tokens": fields["prompt_tokens"],
        "gen_ai.usage.output_tokens": fields["completion_tokens"],
        "gen_ai.usage.cache_read.input_tokens": fields["cached_tokens"],
    }
