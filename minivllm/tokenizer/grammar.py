"""Write the grammar for a request's schema and tools, in llguidance's dialect of Lark."""

import json
import re
from typing import Any

from minivllm.tokenizer.parsers.reasoning import END_THINK, THINK
from minivllm.tokenizer.parsers.tool_calls import CLOSE, OPEN
from minivllm.wire.messages import CallStyle, Chat, Schema, Tool

PYTHON_TAG = "<|python_tag|>"  # Llama 3 may put it before a call
# With free whitespace a small model can fill its whole reply with it.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
LENIENT = {"lenient": True, "coerce_one_of": True}
PLAIN_OBJECT = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


def schema_grammar(schema: Schema) -> str:
    return f"start: {_json(json.loads(schema.text), schema.strict)}"


def tools_grammar(
    chat: Chat, style: CallStyle, answer: Schema | None, added_tokens: dict[str, int]
) -> str | None:
    """`answer` is for a reply that calls nothing. None if the model is free to write anything."""
    tools = [tool for tool in chat.tools if chat.only_tool in (None, tool.name)]
    optional = chat.tool_choice == "auto"
    if optional and not answer and not any(tool.parameters.strict for tool in tools):
        return None
    rules = {"call": " | ".join(_call(tool, style) for tool in tools)}
    if style == "hermes":
        rules |= _hermes(chat.parallel_calls and not chat.only_tool, added_tokens)
    else:
        rules |= _llama3(added_tokens)
    if not optional:
        rules["start"] = "calls"
    elif answer:
        rules["start"] = f"calls | {_json(json.loads(answer.text), answer.strict)}"
    return "\n".join(f"{name}: {body}" for name, body in rules.items())


def after_reasoning(grammar: str, begun: bool, added_tokens: dict[str, int]) -> str:
    """Let the model think freely first: the grammar then holds for the content alone."""
    opener, closer = (_tag(tag, added_tokens) for tag in (THINK, END_THINK))
    thought = "thought" if END_THINK in added_tokens else "thought[lazy]"
    first = "thought GAP?" if begun else f"({opener} thought GAP?)?"
    rules = [f"start: {first} reply", f"{thought}: /(?s:.*)/ {closer}", r"GAP: /\n\n?/"]
    return "\n".join([*rules, re.sub("^start:", "reply:", grammar, flags=re.MULTILINE)])


def _tag(tag: str, added_tokens: dict[str, int]) -> str:
    return f"<[{added_tokens[tag]}]>" if tag in added_tokens else _literal(tag)


def _hermes(several: bool, added_tokens: dict[str, int]) -> dict[str, str]:
    """Its `start` lets free text come first."""
    opener, closer = (_tag(tag, added_tokens) for tag in (OPEN, CLOSE))
    rules = {
        "inside": f'"\\n" call "\\n" {closer}',
        "rest": f'inside ("\\n" {opener} inside)*' if several else "inside",
        "calls": f"{opener} rest",
        "TEXT": "/(?s:.*)/",
        "start": "TEXT | lead rest",
    }
    return rules | {"lead" if OPEN in added_tokens else "lead[lazy]": f"TEXT {opener}"}


def _llama3(added_tokens: dict[str, int]) -> dict[str, str]:
    """One call only, as Llama 3's template takes no more back."""
    tag = f"<[{added_tokens[PYTHON_TAG]}]>? " if PYTHON_TAG in added_tokens else ""
    return {"calls": f"{tag}call", "TEXT": r"/\s*[^{\s](?s:.*)/", "start": "TEXT | calls"}


def _call(tool: Tool, style: CallStyle) -> str:
    key = "arguments" if style == "hermes" else "parameters"
    head = f'{{"name": {json.dumps(tool.name)}, "{key}": '
    arguments = json.loads(tool.parameters.text) | {"type": "object"}
    if _lists_all_it_needs(arguments):  # a function takes no arguments but its own
        arguments["additionalProperties"] = False
    return f'{_literal(head)} {_json(arguments, tool.parameters.strict)} "}}"'


def _lists_all_it_needs(schema: dict[str, Any]) -> bool:
    listed, required = schema.get("properties"), schema.get("required", [])
    well_formed = isinstance(listed, dict) and isinstance(required, list)
    return (
        well_formed
        and schema.keys() <= PLAIN_OBJECT
        and all(isinstance(name, str) and name in schema["properties"] for name in required)
    )


def _json(schema: dict[str, Any], strict: bool) -> str:
    options = LAYOUT if strict else LAYOUT | LENIENT
    return f"%json {json.dumps(schema | {'x-guidance': options})}"


def _literal(text: str) -> str:
    return json.dumps(text)
