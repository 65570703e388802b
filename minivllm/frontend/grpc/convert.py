"""Between minivllm.proto's messages and the core's: requests as bodies, choices as fields."""

import tempfile
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool
from grpc_tools import protoc
from msgspec.structs import asdict

from minivllm.api import shapes
from minivllm.api.checks import Json, invalid, parse_json
from minivllm.api.results import Choice, call_id
from minivllm.wire.messages import FinishInfo, Logprob, OutputDelta

PROTO = Path(__file__).parents[1] / "minivllm.proto"


def load_service() -> Any:
    """Compiled at each start, so that no generated code is tied to one version of protobuf."""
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


def whole_choice(index: int, choice: Choice) -> Json:
    calls = [{"index": at, **vars(call)} for at, call in enumerate(choice.calls)]
    made = {"text": choice.text, "token_ids": choice.tokens, "tool_calls": calls}
    made["reasoning_content"] = choice.reasoning
    return made | _common(index, choice.logprobs, choice.finish)


def part_of_choice(index: int, delta: OutputDelta) -> Json:
    calls = [
        asdict(c) | {"id": c.name and call_id(delta.sequence_id, c.index)}
        for c in delta.calls or ()
    ]
    tokens = [] if delta.token is None else [delta.token]
    made = {"text": delta.text, "token_ids": tokens, "tool_calls": calls}
    made["reasoning_content"] = delta.reasoning
    return made | _common(index, delta.logprobs or [], delta.finish)


def usage_fields(usage: shapes.Usage) -> Json:
    counts = {
        "prompt_tokens": usage["prompt_tokens"],
        "completion_tokens": usage["completion_tokens"],
    }
    return counts | {**usage["prompt_tokens_details"]}


def _common(index: int, logprobs: list[Logprob], finish: FinishInfo | None) -> Json:
    def entry(token_id: int, token: bytes, logprob: float | None) -> Json:
        return {"token_id": token_id, "token": token, "logprob": logprob}

    entries = [
        entry(each.token_id, each.token_bytes, each.logprob)
        | {"top": [entry(*t) for t in each.top]}
        for each in logprobs
    ]
    end = (
        {"finish_reason": finish.reason, "dropped_messages": finish.dropped_messages}
        if finish
        else {}
    )
    return {"index": index, "logprobs": entries, **end}
