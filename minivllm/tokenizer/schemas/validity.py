"""What value each keyword may have. Other keys, such as `title`, constrain nothing."""

from collections.abc import Callable
from typing import Any

from minivllm.tokenizer.schemas.keywords import COUNTED, TYPES

Check = Callable[[Any], bool]


def _a(*types: type) -> Check:
    return lambda value: type(value) in types


def _list_of(check: Check) -> Check:
    return lambda value: isinstance(value, list) and all(map(check, value))


def _map_of(check: Check) -> Check:
    return lambda value: isinstance(value, dict) and all(map(check, value.values()))


def _either(first: Check, second: Check) -> Check:
    return lambda value: first(value) or second(value)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= 1.7976931348623157e308


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value % 1 == 0


def _is_type(value: Any) -> bool:
    return isinstance(value, str) and value in TYPES


_is_schema = _a(dict, bool)
_are_names = _list_of(_a(str))

# A subschema is checked when it is read, so that a fault costs only the keyword that has it.
CHECKS: dict[str, Check] = {
    "type": _either(_is_type, _list_of(_is_type)),
    "const": lambda value: True,
    "required": _are_names,
    "items": _a(dict, bool, list),
    "multipleOf": lambda value: _is_number(value) and value > 0,
    "dependentRequired": _map_of(_are_names),
    "dependentSchemas": _map_of(_is_schema),
    "dependencies": _map_of(_either(_are_names, _is_schema)),
    **dict.fromkeys(("$ref", "$dynamicRef", "$recursiveRef", "pattern", "format"), _a(str)),
    **dict.fromkeys(("enum", "allOf", "anyOf", "oneOf", "prefixItems"), _a(list)),
    **dict.fromkeys(("properties", "patternProperties"), _a(dict)),
    **dict.fromkeys(("uniqueItems", "nullable"), _a(bool)),
    **dict.fromkeys(("minimum", "maximum"), _is_number),
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), _either(_is_number, _a(bool))),
    **dict.fromkeys(("not", "if", "then", "else", "contains", "propertyNames"), _is_schema),
    **dict.fromkeys(("additionalItems", "additionalProperties"), _is_schema),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), _is_schema),
    **{end + what: _is_count for end in ("min", "max") for what in (*COUNTED.values(), "Contains")},
}
