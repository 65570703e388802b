"""The rules for tool calls, from the same description of their format that the parser has."""

import json
from typing import Any

from minivllm.errors import RequestError
from minivllm.tokenizer.grammars.lark import Lark
from minivllm.tokenizer.parsers.literals import ANY_TYPE, argument_types
from minivllm.tokenizer.parsers.markers import fill
from minivllm.tokenizer.schemas import enforceable, json_rule
from minivllm.wire.messages import CallFormat, Tool

Json = dict[str, Any]
ANY_KEY = "/[A-Za-z_][A-Za-z0-9_]{0,63}/"
_NOTES = {"title", "description", "default", "examples", "deprecated", "$defs", "$schema"}
# What still holds when only the listed properties are written, and all that are required.
_OF_LISTED = _NOTES | {"type", "properties", "required", "additionalProperties"}


def call_rule(lark: Lark, tools: list[Tool], form: CallFormat) -> str:
    """Return the rule for one call, from its head to its tail."""

    def one(tool: Tool) -> str:
        schema = enforceable(tool.parameters, tool.name)
        pairs = form.layout == "pairs"
        arguments = _pairs_rule(lark, tool, schema, form) if pairs else json_rule(schema)
        in_json = form.layout == "object"
        name = json.dumps(tool.name, ensure_ascii=False)[1:-1] if in_json else tool.name
        head, tail = (lark.marker(fill(each, name=name)) for each in (form.head, form.tail))
        return f"{head} {arguments} {tail}"

    return lark.either(map(one, tools))


def guided_types(tool: Tool, form: CallFormat) -> dict[str, list[str]]:
    """Return the arguments' types for the parser. A string that is written as JSON is not one."""
    schema = enforceable(tool.parameters, tool.name)
    stated = argument_types(schema)
    return {
        key: ANY_TYPE[1:] if _raw_values(each, form) is None else stated[key]
        for key, each in schema.get("properties", {}).items()
    }


def _pairs_rule(lark: Lark, tool: Tool, schema: Json, form: CallFormat) -> str:
    properties, required = schema.get("properties", {}), schema.get("required", [])
    others = (schema.keys() - _OF_LISTED) | (set(required) - properties.keys())
    if others and tool.parameters.strict:
        cause = f"this model writes arguments one by one, so {min(others)!r} cannot be enforced"
        raise RequestError(f"the tool {tool.name}: {cause}", "invalid_schema", "tools")
    shared = {"$defs": schema["$defs"]} if "$defs" in schema else {}
    first_key, next_key = lark.marker(form.first_key), lark.marker(form.next_key)
    whole = rest = ""  # from each argument on: if it may be the first, and if it may not
    if not properties and schema.get("additionalProperties", True) is True:
        pair = _free_pair(lark, form)
        return pair and f"({first_key} {pair} ({next_key} {pair})*)?"
    for key, each in reversed([pair for pair in properties.items() if pair[1] is not False]):
        pair = _pair_rule(lark, key, ({} if each is True else each) | shared, form)
        whole = lark.either([f"{first_key} {pair} {rest}", *[whole] * (key not in required)])
        rest = lark.rule(f"({next_key} {pair}){'' if key in required else '?'} {rest}")
    return whole


def _pair_rule(lark: Lark, key: str, schema: Json, form: CallFormat) -> str:
    values = _raw_values(schema, form)
    types = argument_types(schema | {"properties": {key: schema}}).get(key, [])
    wanted = "string" if values is not None else next((t for t in types if t != "string"), "object")
    used = next((each for each in form.values if wanted in each.types), form.values[-1])
    opener, closer = key + used.opener, fill(used.closer, key=key)
    if values is None:
        return lark.rule(f"{lark.marker(opener)} {json_rule(schema)} {lark.marker(closer)}")
    if values:
        return lark.either(lark.marker(opener + each + closer) for each in values)
    return lark.rule(f"{lark.marker(opener)} {lark.up_to(closer)}")


def _free_pair(lark: Lark, form: CallFormat) -> str:
    """Return the rule for an argument of any name, or "" if its closer must repeat that."""
    repeats_key = any("{key}" in each.closer for each in form.values)
    return "" if repeats_key else f"{ANY_KEY} {_pair_rule(lark, '', {}, form)}"


def _raw_values(schema: Any, form: CallFormat) -> list[str] | None:
    """Return the strings that may stand unquoted, [] for any, or None if only JSON will do."""
    raw = [
        each for each in form.values if "string" in each.types and each.closer.strip() not in "\"'"
    ]
    if not (raw and isinstance(schema, dict)):
        return None
    rules = {key: value for key, value in schema.items() if key not in _NOTES}
    nullable = [{"type": "string"}, {"type": "null"}]
    if rules in (nullable[0], {"type": ["string", "null"]}, {"anyOf": nullable}):
        return []
    values = rules.pop("enum", None)
    if values and rules in ({}, nullable[0]) and all(isinstance(each, str) for each in values):
        return None if any("<" in each or "{" in each for each in values) else list(values)
    return None
