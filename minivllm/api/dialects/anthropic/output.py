"""A reply as Anthropic's message, whole or as events."""

from collections.abc import Iterator

from minivllm.api.blocks import Block, Blocks, Step, seal
from minivllm.api.checks import Json
from minivllm.api.dialects.anthropic import shapes
from minivllm.api.dialects.base import StreamWriter, sse_event
from minivllm.errors import RequestError
from minivllm.wire.messages import OutputDelta

STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "stop_sequence": "stop_sequence",
    "tool_calls": "tool_use",
}
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
DELTAS = {  # each with the key of its text
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def error_json(error: RequestError) -> shapes.MessageError:
    kind = ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


def _usage(prompt: int, cached: int, output: int) -> shapes.MessageUsage:
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": output,
    }


class MessageWriter(StreamWriter):
    def __init__(self, request_id: str, model: str, show_thinking: bool) -> None:
        self._id = request_id.replace("req-", "msg_")
        self._model = model
        self._show_thinking = show_thinking
        self.blocks = Blocks()

    def message(self) -> shapes.Message:
        """Return the message so far."""
        end = self.blocks.finish
        counts = (end.prompt_tokens, end.cached_tokens, end.completion_tokens) if end else (0, 0, 0)
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": list(map(self._content, self.blocks.found)),
            "stop_reason": STOP_REASONS[end.reason] if end else None,
            "stop_sequence": end.stop if end else None,
            "usage": _usage(*counts),
        }

    def start(self, prompt_tokens: int, cached_tokens: int) -> bytes:
        message = {**self.message(), "usage": _usage(prompt_tokens, cached_tokens, 0)}
        return sse_event({"type": "message_start", "message": message})

    def keep_alive(self) -> bytes:
        return sse_event({"type": "ping"})

    def delta(self, index: int, delta: OutputDelta, prompt_tokens: int) -> bytes:
        return b"".join(
            sse_event({"type": f"content_block_{name}", "index": block.index, **fields})
            for step, block in self.blocks.add(delta)
            for name, fields in self._events(step, block)
        )

    def error(self, error: RequestError) -> bytes:
        return sse_event(error_json(error))

    def end(self) -> bytes:
        message = self.message()
        delta = {"stop_reason": message["stop_reason"], "stop_sequence": message["stop_sequence"]}
        last = {"type": "message_delta", "delta": delta, "usage": message["usage"]}
        return sse_event(last) + sse_event({"type": "message_stop"})

    def _events(self, step: Step, block: Block) -> Iterator[tuple[str, Json]]:
        thinking = block.kind == "reasoning"
        if step == "open":
            yield "start", {"content_block": self._content(block)}
        elif step == "close":
            if thinking:
                yield "delta", {"delta": {"type": "signature_delta", "signature": seal(block.text)}}
            yield "stop", {}
        elif self._show_thinking or not thinking:
            kind, key = DELTAS[block.kind]
            yield "delta", {"delta": {"type": kind, key: block.pieces[-1]}}

    def _content(self, block: Block) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            shown = block.text if self._show_thinking else ""
            return {
                "type": "thinking",
                "thinking": shown,
                "signature": block.text and seal(block.text),
            }
        use_id = block.call_id.replace("call_", "toolu_")
        return {"type": "tool_use", "id": use_id, "name": block.name, "input": block.arguments()}
