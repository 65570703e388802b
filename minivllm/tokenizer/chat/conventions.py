"""Formats for the templates that show no calls, and calls and tools written as a turn's text."""

import json
from collections.abc import Container

from minivllm.tokenizer.chat.rewrites import Turns, joined
from minivllm.tokenizer.chat.template import Json
from minivllm.tokenizer.parsers.literals import ANY_TYPE, type_of
from minivllm.tokenizer.parsers.markers import fill
from minivllm.wire.messages import CallFormat, ValueFormat

_HEAD = '{"name": "{name}", "arguments": '
_OPEN, _CLOSE = "<tool_call>\n", "\n</tool_call>"
HERMES = CallFormat("object", [_OPEN], [_OPEN], _HEAD, f"{_CLOSE}\n{_OPEN}", _CLOSE, "}")
# Granite 3 is told to write this tag, and often writes Hermes's.
_GRANITE = "<|tool_call|>"
JSON_LIST = CallFormat(
    "object", [f"{_GRANITE}["], [f"{_GRANITE}[", _GRANITE, _OPEN], _HEAD, ", ", "]", "}"
)
_LFM = "<|tool_call_start|>"
PYTHONIC = CallFormat(
    layout="pairs",
    first=[f"{_LFM}["],
    anywhere=[f"{_LFM}["],
    head="{name}(",
    between="), ",
    end=")]<|tool_call_end|>",
    next_key=", ",
    values=[ValueFormat("=", "", ANY_TYPE[1:])],
)
TOOLS_NOTE = "You can call these functions:\n<tools>\n{}\n</tools>"
CALLS_NOTE = "Write each call like this:\n{}"
RESULTS_NOTE = "The user then gives you its result. Answer from that in plain words."


def usual_format(source: str, tokens: Container[str]) -> CallFormat:
    """Choose by a tag that the template's instructions or the vocabulary give away."""
    return JSON_LIST if _GRANITE in source else PYTHONIC if _LFM in tokens else HERMES


def write_calls(calls: list[Json], form: CallFormat) -> str:
    text = ""
    for index, call in enumerate(calls):
        slots = {"name": call["function"]["name"], "id": call["id"], "index": str(index)}
        between = f"{form.end}\n{form.first[0]}" if form.between is None else form.between
        text += fill((between if index else form.first[0]) + form.head, **slots)
        text += _write_arguments(call["function"]["arguments"], form) + fill(form.tail, **slots)
    return text + form.end


def calls_as_text(turns: Turns, form: CallFormat) -> Turns:
    written = []
    for turn in map(dict, turns):
        if calls := turn.pop("tool_calls", None):
            turn["content"] = joined(turn["content"], write_calls(calls, form).strip())
        written.append(turn)
    return written


def example_call(form: CallFormat) -> str:
    function = {"name": "function_name", "arguments": {"argument_name": "value"}}
    return write_calls([{"id": "a1b2c3d4e", "function": function}], form).strip()


def with_note(turns: Turns, note: str) -> Turns:
    if turns[0]["role"] == "system":
        return [turns[0] | {"content": joined(turns[0]["content"], note)}, *turns[1:]]
    return [{"role": "system", "content": note}, *turns]


def _write_arguments(arguments: object, form: CallFormat) -> str:
    if form.layout != "pairs" or not isinstance(arguments, dict):
        return json.dumps(arguments, ensure_ascii=False)
    text = ""
    for key, value in arguments.items():
        own = [each for each in form.values if type_of(value) in each.types]
        used = (own or form.values)[0]
        raw = value if own and isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        text += (form.next_key if text else form.first_key) + key + used.opener + raw
        text += fill(used.closer, key=key)
    return text
