"""Between minivllm.proto's messages and the core's: requests as bodies, choices as fields."""

import tempfile
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool
from grpc_tools import protoc
from msgspec.structs import asdict

from minivllm.api import shapes
from minivllm.api.checks import Json, invalid, parse_json
from minivllm.api.dialects.base import ModelEndpoint
from minivllm.api.results import Choice, call_id, total_usage
from minivllm.wire.messages import OutputDelta, Request

PROTO = Path(__file__).parents[1] / "minivllm.proto"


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
            value = list(map(_plain, value)) if field.message_type else list(value)
        elif field.message_type:
            value = _plain(value)
        elif field.name.endswith("_json"):
            value = parse_json(value, field.name)
        fields[field.name.removesuffix("_json")] = value
    return fields


def whole_reply(endpoint: ModelEndpoint, choices: list[Choice]) -> Json:
    request = endpoint.request
    usage = _usage(total_usage(choices, request.n))
    head = {"id": request.id, "model": endpoint.model, "usage": usage}
    if request.pooling:
        return head | {"embeddings": [{"values": choice.vector()} for choice in choices]}
    listed = []
    for index, choice in enumerate(choices):
        calls = [{"index": at, **vars(call)} for at, call in enumerate(choice.calls)]
        listed.append(_choice(index, choice, choice.tokens, calls))
    return head | {"choices": listed, "seed": request.sampling.seed}


def stream_event(
    request: Request, index: int, delta: OutputDelta, usage: shapes.Usage | None
) -> Json:
    """Return a delta's event. The last one is given the `usage`, and has the seed too."""
    calls = [
        asdict(call) | {"id": call.name and call_id(delta.sequence_id, call.index)}
        for call in delta.calls or ()
    ]
    tokens = [] if delta.token is None else [delta.token]
    event = {"id": request.id, "choice": _choice(index, delta, tokens, calls)}
    return event | {"usage": _usage(usage), "seed": request.sampling.seed} if usage else event


def _choice(index: int, output: Choice | OutputDelta, tokens: list[int], calls: list[Json]) -> Json:
    return {
        "index": index,
        "text": output.text,
        "token_ids": tokens,
        "tool_calls": calls,
        "reasoning_content": output.reasoning,
        "logprobs": [
            _logprob(each.token_id, each.token_bytes, each.logprob)
            | {"top": [_logprob(*top) for top in each.top]}
            for each in output.logprobs or ()
        ],
        "finish_reason": output.finish and output.finish.reason,
        "dropped_messages": output.finish and output.finish.dropped_messages,
    }


def _logprob(token_id: int, token: bytes, logprob: float | None) -> Json:
    return {"token_id": token_id, "token": token, "logprob": logprob}


def _usage(usage: shapes.Usage) -> Json:
    return {
        "prompt_tokens": usage["prompt_tokens"],
        "completion_tokens": usage["completion_tokens"],
        **usage["prompt_tokens_details"],
    }
