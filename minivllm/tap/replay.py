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
from minivllm.api.endpoints import MODEL_ENDPOINTS
from minivllm.bench.client import Client
from minivllm.errors import MinivllmError, RequestError
from minivllm.tap.tapped import Tapped, View
from minivllm.utils.logs import printable
from minivllm.wire import messages as m

Reply = defaultdict[int, list[str]]  # for each choice, what each token said


@dataclass
class Recorded:
    time: float
    request: m.Request
    reply: Reply = field(default_factory=lambda: defaultdict(list))
    ended: int = 0  # choices
    refusal: str | None = None


class Requests(View):
    def __init__(self, follows: Callable[[str], bool]) -> None:
        self.found: dict[str, Recorded] = {}
        self._follows = follows

    def see(self, tapped: Tapped) -> None:
        match tapped.message if tapped.type in ("Request", "Deltas", "Refused") else None:
            case m.Request() as request if self._follows(request.id):
                self.found[request.id] = Recorded(tapped.time, request)
            case m.RequestFailed() as refused if refused.id in self.found:
                self.found[refused.id].refusal = refused.code
            case m.Deltas(_, deltas):
                for delta in deltas:
                    name, choice = m.split_sequence_id(delta.sequence_id)
                    if recorded := self.found.get(name):
                        recorded.ended += delta.finish is not None
                        if delta.token is not None:
                            calls = "".join(call.arguments for call in delta.calls or ())
                            recorded.reply[choice].append(delta.reasoning + delta.text + calls)


async def replay(client: Client, work: list[Recorded], speed: float) -> Counter[str]:
    """Counts the verdicts."""

    async def send(recorded: Recorded) -> str:
        await asyncio.sleep((recorded.time - work[0].time) / speed)
        began = time.perf_counter()
        try:
            verdict, detail = await _compare(client, recorded), ""
        except MinivllmError as error:
            alike = isinstance(error, RequestError) and error.code == recorded.refusal
            verdict, detail = "same" if alike else "failed", f"  {error}"
        took = f"{1000 * (time.perf_counter() - began):.0f} ms"
        print(printable(f"{recorded.request.id} {verdict:<9} {took:>9}{detail}"), flush=True)
        return verdict

    return Counter(await asyncio.gather(*map(send, work)))


async def _compare(client: Client, recorded: Recorded) -> str:
    """A reply that was cut short is followed only as far as it went."""
    request, before, reply = recorded.request, recorded.reply, Reply(list)
    if request.pooling:
        body = {"input": request.prompts, "dimensions": request.pooling.dimensions}
        await client.call("POST", "/embeddings", body | _priority(request))
        return "answered"
    whole = recorded.ended == request.choices
    async with aclosing(client.events(*as_call(request))) as events:
        async for event in events:
            if event["index"] is not None:
                calls = "".join(c["function"]["arguments"] for c in event.get("tool_calls", ()))
                said = event.get("reasoning_content", "") + event["token"] + calls
                reply[event.get("choice", 0)].append(said)
            if not whole and all(len(reply[c]) >= len(tokens) for c, tokens in before.items()):
                break
    if not (whole or before):
        return "answered"
    same = reply == before if whole else all(reply[c][: len(t)] == t for c, t in before.items())
    return "same" if same else "different"


def as_call(request: m.Request) -> tuple[str, Json]:
    """The path and the body that give this request again."""
    body: Json = msgspec.to_builtins(request.sampling) | _priority(request)
    body |= {"n": request.n, "stop": request.stop, "ignore_eos": request.ignore_eos, "stream": True}
    body["logit_bias"] = dict(body.get("logit_bias", ()))
    if (top := body.get("logprobs")) is not None:
        body |= {"logprobs": True, "top_logprobs": top}
    if schema := request.schema:
        described = {"schema": json.loads(schema.text), "strict": schema.strict}
        body["response_format"] = {"type": "json_schema", "json_schema": described}
    body["max_tokens"] = request.max_tokens
    if isinstance(chat := request.prompts[0], m.Chat):
        return "/chat", body | _conversation(chat)
    if (
        request.max_tokens is None
        and request.default_max_tokens != MODEL_ENDPOINTS["/generate"].default_max_tokens
    ):
        body["max_tokens"] = request.default_max_tokens
    return "/generate", body | {"prompt": request.prompts, "echo": request.echo}


def _priority(request: m.Request) -> Json:
    return {"priority": next(name for name, at in PRIORITIES.items() if at == request.priority)}


def _conversation(chat: m.Chat) -> Json:
    return {
        "messages": json.loads(chat.turns),
        "tools": [json.loads(tool.definition) for tool in chat.tools],
        "tool_choice": {"function": {"name": chat.only_tool}}
        if chat.only_tool
        else chat.tool_choice,
        "parallel_tool_calls": chat.parallel_calls,
        "chat_template_kwargs": json.loads(chat.variables),
        "truncation": "auto" if chat.drop_oldest else "disabled",
    }
