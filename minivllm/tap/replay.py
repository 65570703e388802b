"""Send a recording's requests to a server again, at their own pace, and compare the replies."""

import asyncio
import json
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, field

import msgspec

from minivllm.api.bodies import PRIORITIES
from minivllm.api.checks import Json
from minivllm.api.dialects import scoring
from minivllm.api.images import as_parts
from minivllm.errors import MinivllmError, RequestError
from minivllm.tap.listener import Tapped, View
from minivllm.utils.http_client import Client, with_status
from minivllm.utils.logs import printable
from minivllm.wire import messages as m

Reply = defaultdict[int, list[str]]  # for each choice, the text of each token


@dataclass
class Recorded:
    time: float
    request: m.Request
    reply: Reply = field(default_factory=lambda: defaultdict(list))
    finished_choices: int = 0
    error_code: str | None = None


class RequestCollector(View):
    """Collects the followed requests, each with its reply."""

    def __init__(self, follows: Callable[[str], bool]) -> None:
        self.found: dict[str, Recorded] = {}
        self._follows = follows

    def see(self, tapped: Tapped) -> None:
        match tapped.message if tapped.type in ("Request", "Deltas", "Refused") else None:
            case m.Request() as request if self._follows(request.id):
                self.found[request.id] = Recorded(tapped.time, request)
            case m.RequestFailed() as failure if failure.id in self.found:
                self.found[failure.id].error_code = failure.code
            case m.Deltas(_, deltas):
                for delta in deltas:
                    request_id, choice = m.split_sequence_id(delta.sequence_id)
                    if recorded := self.found.get(request_id):
                        recorded.finished_choices += delta.finish is not None
                        if delta.token is not None:
                            calls = "".join(call.arguments for call in delta.calls or ())
                            recorded.reply[choice].append(delta.reasoning + delta.text + calls)


async def replay(client: Client, work: list[Recorded], speed: float) -> Counter[str]:
    """Print a verdict for each request, and return the count of each verdict."""

    async def send(recorded: Recorded) -> str:
        await asyncio.sleep((recorded.time - work[0].time) / speed)
        began = time.perf_counter()
        try:
            verdict, detail = await _compare(client, recorded), ""
        except RequestError as error:
            verdict = "same" if error.code == recorded.error_code else "failed"
            detail = f"  {with_status(error.status, error)}"
        except MinivllmError as error:
            verdict, detail = "failed", f"  {error}"
        took = f"{1000 * (time.perf_counter() - began):.0f} ms"
        print(printable(f"{recorded.request.id} {verdict:<9} {took:>9}{detail}"), flush=True)
        return verdict

    return Counter(await asyncio.gather(*map(send, work)))


async def _compare(client: Client, recorded: Recorded) -> str:
    """Send a request and return the verdict. A reply that was cut short is compared that far."""
    request = recorded.request
    before = recorded.reply
    reply = Reply(list)
    if request.pooling:
        path, body = scoring.as_call(request)
        await client.call("POST", path, body | _shared(request))
        return "answered"
    whole = recorded.finished_choices == request.choices
    async with aclosing(client.events(*as_call(request))) as events:
        async for event in events:
            if event["index"] is not None:
                calls = "".join(c["function"]["arguments"] for c in event.get("tool_calls", ()))
                text = event.get("reasoning_content", "") + event["token"] + calls
                reply[event.get("choice", 0)].append(text)
            if not whole and all(len(reply[c]) >= len(tokens) for c, tokens in before.items()):
                break
    if not (whole or before):
        return "answered"
    same = reply == before if whole else all(reply[c][: len(t)] == t for c, t in before.items())
    return "same" if same else "different"


def as_call(request: m.Request) -> tuple[str, Json]:
    """Return the path and the body that give this request again."""
    body: Json = msgspec.to_builtins(request.sampling) | _shared(request)
    body |= {"n": request.n, "stop": request.stop, "ignore_eos": request.ignore_eos}
    body["stop_token_ids"] = request.stop_token_ids
    body["skip_special_tokens"] = request.skip_special_tokens
    body["include_stop_str_in_output"] = request.include_stop
    body["logit_bias"] = dict(body.get("logit_bias", ()))
    if (top := body.get("logprobs")) is not None:
        body |= {"logprobs": True, "top_logprobs": top}
    if request.schema:
        body |= _constraint(request.schema)
    body["max_tokens"] = request.max_tokens
    body["n_predict"] = request.default_max_tokens or -1
    if isinstance(chat := request.prompts[0], m.Chat):
        return "/chat", body | _conversation(chat)
    return "/generate", body | {"prompt": request.prompts, "echo": request.echo}


def _shared(request: m.Request) -> Json:
    """Return the fields that embeddings have too."""
    return {
        "model": request.adapter or request.model or None,
        "priority": next(name for name, at in PRIORITIES.items() if at == request.priority),
        "cache_salt": request.cache_salt,
        "add_special_tokens": request.add_special_tokens,
    }


def _constraint(schema: m.Schema) -> Json:
    if schema.syntax == "json":
        described = {"schema": json.loads(schema.text), "strict": schema.strict}
        return {"response_format": {"type": "json_schema", "json_schema": described}}
    given = json.loads(schema.text) if schema.syntax == "choice" else schema.text
    return {"structured_outputs": {schema.syntax: given}}


def _conversation(chat: m.Chat) -> Json:
    turns = json.loads(chat.turns)
    return {
        "messages": [turn | {"content": as_parts(turn["content"], chat.images)} for turn in turns],
        "tools": [json.loads(tool.definition) for tool in chat.tools],
        "tool_choice": _tool_choice(chat),
        "parallel_tool_calls": chat.parallel_calls,
        "chat_template_kwargs": json.loads(chat.variables),
        "truncation": "auto" if chat.drop_oldest else "disabled",
        "continue_final_message": chat.continue_final,
        "thinking_token_budget": chat.thinking_budget,
    }


def _tool_choice(chat: m.Chat) -> str | Json:
    if chat.only_tool:
        return {"function": {"name": chat.only_tool}}
    if chat.allowed_tools is None:
        return chat.tool_choice
    tools = [{"function": {"name": name}} for name in chat.allowed_tools]
    return {"type": "allowed_tools", "allowed_tools": {"mode": chat.tool_choice, "tools": tools}}
