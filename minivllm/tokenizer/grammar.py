"""Write the grammar for a request's schema and tools, in llguidance's dialect of Lark."""

import json
import re
from typing import Any

from minivllm.tokenizer.parsers import TOOL_PARSERS
from minivllm.tokenizer.parsers.reasoning import END_THINK, THINK
from minivllm.tokenizer.parsers.tool_calls import lark_tag
from minivllm.wire.messages import Chat, Schema, Tool

# With free whitespace a small model can fill its whole reply with spaces.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
LENIENT = {"lenient": True, "coerce_one_of": True}
PLAIN_OBJECT = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


def schema_grammar(schema: Schema) -> str:
    return f"start: {_json(json.loads(schema.text), schema.strict)}"


def tools_grammar(
    chat: Chat, style: str, answer: Schema | None, added_tokens: dict[str, int]
) -> str | None:
    """Return None if the model may write anything. `answer` binds a reply that calls no tool."""
    tools = [tool for tool in chat.tools if chat.only_tool in (None, tool.name)]
    optional = chat.tool_choice == "auto"
    if optional and not answer and not any(tool.parameters.strict for tool in tools):
        return None
    parser = TOOL_PARSERS[style]
    rules = {"call": " | ".join(_call(tool, parser.arguments_key) for tool in tools)}
    rules |= parser.grammar_rules(chat.parallel_calls and not chat.only_tool, added_tokens)
    if not optional:
        rules["start"] = "calls"
    elif answer:
        rules["start"] = f"calls | {_json(json.loads(answer.text), answer.strict)}"
    return "\n".join(f"{name}: {body}" for name, body in rules.items())


def after_reasoning(grammar: str, begun: bool, added_tokens: dict[str, int]) -> str:
    """Return a grammar that lets the model reason freely, and binds only the content."""
    opener, closer = (lark_tag(tag, added_tokens) for tag in (THINK, END_THINK))
    thought = "thought" if END_THINK in added_tokens else "thought[lazy]"
    first = "thought GAP?" if begun else f"({opener} thought GAP?)?"
    rules = [f"start: {first} reply", f"{thought}: /(?s:.*)/ {closer}", r"GAP: /\n\n?/"]
    return "\n".join([*rules, re.sub("^start:", "reply:", grammar, flags=re.MULTILINE)])


def _call(tool: Tool, arguments_key: str) -> str:
    head = f'{{"name": {json.dumps(tool.name)}, "{arguments_key}": '
    arguments = json.loads(tool.parameters.text) | {"type": "object"}
    if _lists_required_properties(arguments):  # a function takes no arguments but its own
        arguments["additionalProperties"] = False
    return f'{json.dumps(head)} {_json(arguments, tool.parameters.strict)} "}}"'


def _lists_required_properties(schema: dict[str, Any]) -> bool:
    return (
        schema.keys() <= PLAIN_OBJECT
        and isinstance(properties := schema.get("properties"), dict)
        and isinstance(required := schema.get("required", []), list)
        and all(isinstance(name, str) and name in properties for name in required)
    )


def _json(schema: dict[str, Any], strict: bool) -> str:
    options = LAYOUT if strict else LAYOUT | LENIENT
    return f"%json {json.dumps(schema | {'x-guidance': options})}"
