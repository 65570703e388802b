"""Between minivllm.proto's messages and the core's: requests as bodies, choices as fields."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool
from grpc_tools import protoc
from msgspec.structs import asdict

from minivllm.api import shapes
from minivllm.api.checks import Json, invalid, parse_json
from minivllm.api.dialects.base import ModelEndpoint
from minivllm.api.parsing import slices
from minivllm.api.results import Choice, call_id, total_usage
from minivllm.wire.messages import Logprob, OutputDelta

PROTO = Path(__file__).parents[1] / "minivllm.proto"
EVENT_LOGPROBS = 256
EVENT_CHARACTERS = 1 << 18


def load_service() -> Any:
    """Compile the proto at each start, so that no generated code ties us to one protobuf."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "descriptors"
        protoc.main(["protoc", f"-I{PROTO.parent}", f"--descriptor_set_out={output}", PROTO.name])
        [file] = descriptor_pb2.FileDescriptorSet.FromString(output.read_bytes()).file
    pool = descriptor_pool.Default()  # which is where reflection looks
    return pool.AddSerializedFile(file.SerializeToString()).services_by_name["Inference"]


def to_body(request: Any) -> Json:
    fields = _plain(request)
    fields |= fields.pop("options", {})
    if "top_logprobs" in fields:
        fields["logprobs"] = True
    for name in ("prompt", "input"):
        if ids := fields.pop(f"{name}_ids", None):
            if name in fields:
                raise invalid(name, f"give it or {name}_ids, not both")
            fields[name] = [each.get("ids", []) for each in ids]
    if "tool_name" in fields:
        fields["tool_choice"] = {"function": {"name": fields.pop("tool_name")}}
    if "tools" in fields:
        fields["tools"] = [{"function": tool} for tool in fields["tools"]]
    for message in fields.get("messages", ()):
        calls = [{"id": call.get("id"), "function": call} for call in message.get("tool_calls", ())]
        message |= {"content": message.get("content", ""), "tool_calls": calls}
    return fields


def _plain(message: Any) -> Json:
    fields: Json = {}
    for field, value in message.ListFields():
        if field.message_type and field.message_type.GetOptions().map_entry:
            value = dict(value)
        elif field.is_repeated:
            value = list(map(_plain, value)) if field.message_type else _listed(value)
        elif field.message_type:
            value = _plain(value)
        elif field.name.endswith("_json"):
            value = parse_json(value, field.name)
        fields[field.name.removesuffix("_json")] = value
    return fields


def _listed(values: Any) -> list[Any]:
    listed: list[Any] = []
    for part in slices(values):
        listed += part
    return listed


def whole_reply(kind: Any, endpoint: ModelEndpoint, choices: list[Choice]) -> Any:
    """Build a reply choice by choice, so that a thread gives up the GIL in between."""
    request = endpoint.request
    reply = kind(id=request.id, model=endpoint.model, usage=_usage(total_usage(choices, request.n)))
    for index, choice in enumerate(choices):
        if request.pooling:
            reply.embeddings.add(values=choice.vector(), index=index)
            continue
        calls = [{"index": at, **vars(call)} for at, call in enumerate(choice.calls)]
        added = reply.choices.add(**_choice(index, choice, choice.tokens, calls))
        for each in choice.logprobs or ():
            added.logprobs.add(**_with_top(each))
        reply.seed = request.sampling.seed
    return reply


def stream_events(
    endpoint: ModelEndpoint, index: int, delta: OutputDelta, usage: shapes.Usage | None
) -> Iterator[Json]:
    """Yield a delta's events, each far below the 4 MiB that clients take by default.

    The last delta is given the `usage`.
    """
    request = endpoint.request
    head = {"id": request.id} | ({"usage": _usage(usage)} if usage else {})
    if request.pooling:
        (choice := Choice()).add(delta)
        embeddings = [{"values": choice.vector(), "index": index}]
        yield head | {"model": endpoint.model, "embeddings": embeddings}
        return
    text, logprobs = delta.text, delta.logprobs or []
    while len(logprobs) > EVENT_LOGPROBS or len(text) > EVENT_CHARACTERS:  # an echoed prompt
        part = {"index": index, "text": text[:EVENT_CHARACTERS]}
        part["logprobs"] = list(map(_with_top, logprobs[:EVENT_LOGPROBS]))
        yield {"id": request.id, "choice": part}
        text, logprobs = text[EVENT_CHARACTERS:], logprobs[EVENT_LOGPROBS:]
    calls = [
        asdict(call) | {"id": call.name and call_id(delta.sequence_id, call.index)}
        for call in delta.calls or ()
    ]
    last = _choice(index, delta, [] if delta.token is None else [delta.token], calls)
    last |= {"text": text, "logprobs": list(map(_with_top, logprobs))}
    yield head | {"choice": last} | ({"seed": request.sampling.seed} if usage else {})


def _choice(index: int, output: Choice | OutputDelta, tokens: list[int], calls: list[Json]) -> Json:
    return {
        "index": index,
        "text": output.text,
        "token_ids": tokens,
        "tool_calls": calls,
        "reasoning_content": output.reasoning,
        "finish_reason": output.finish and output.finish.reason,
        "dropped_messages": output.finish and output.finish.dropped_messages,
    }


def _with_top(entry: Logprob) -> Json:
    top = [_logprob(*each) for each in entry.top]
    return _logprob(entry.token_id, entry.token_bytes, entry.logprob) | {"top": top}


def _logprob(token_id: int, token: bytes, logprob: float | None) -> Json:
    return {"token_id": token_id, "token": token, "logprob": logprob}


def _usage(usage: shapes.Usage) -> Json:
    return {
        "prompt_tokens": usage["prompt_tokens"],
        "completion_tokens": usage["completion_tokens"],
        **usage["prompt_tokens_details"],
    }
