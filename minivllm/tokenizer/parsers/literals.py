"""Arguments that are not written in JSON: their values, and the types that a schema gives them."""

import ast
import contextlib
import json
import re
import warnings
from typing import Any

ANY_TYPE = ["string", "number", "boolean", "null", "array", "object"]
_TYPE_NAMES = {str: "string", int: "number", float: "number", bool: "boolean", list: "array"}
_BARE_KEY = re.compile(r"([{,]\s*)([\w.$@-]+)(?=\s*:)")
_CONSTANTS = {"true": True, "false": False, "null": None}
MAX_REFERENCES = 64  # followed for one argument


def type_of(value: Any) -> str:
    return "null" if value is None else _TYPE_NAMES.get(type(value), "object")


def as_json(text: str, types: list[str], quote: str = "") -> str:
    """Return an argument as JSON. Text that is no literal of a wanted type is a string."""
    with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        value = _parse(text.strip(), quote)
        if "string" not in types or (type_of(value) in types and not isinstance(value, str)):
            (written := json.dumps(value, ensure_ascii=False, allow_nan=False)).encode()
            return written
    return json.dumps(text, ensure_ascii=False)


def argument_types(schema: dict[str, Any]) -> dict[str, list[str]]:
    """Return the JSON types of each argument of a tool, however odd its schema is."""
    found: dict[str, list[str]] = {}
    for part in _alternatives(schema, schema):
        properties = part.get("properties")
        for key, each in properties.items() if isinstance(properties, dict) else ():
            stated = [name for one in _alternatives(each, schema) for name in _stated_types(one)]
            found[key] = [name for name in ANY_TYPE if name in found.get(key, []) + stated]
    return {key: types for key, types in found.items() if types}


def _parse(text: str, quote: str) -> Any:
    if quote:  # the strings are raw, and the keys bare
        pieces = text.split(quote)
        pieces[::2] = [_BARE_KEY.sub(r'\1"\2"', piece) for piece in pieces[::2]]
        pieces[1::2] = [json.dumps(piece, ensure_ascii=False) for piece in pieces[1::2]]
        text = "".join(pieces)
    with contextlib.suppress(ValueError):
        return json.loads(text, strict=False)
    with warnings.catch_warnings(action="ignore"):  # of escapes that Python does not know
        return ast.literal_eval(_JsonConstants().visit(ast.parse(text, mode="eval")))


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_CONSTANTS[node.id]) if node.id in _CONSTANTS else node


def _alternatives(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a schema, and those that it refers to or combines."""
    found = [schema] if isinstance(schema, dict) else []
    for each in found:
        if len(found) > MAX_REFERENCES:
            break
        lists = (each.get(keyword) for keyword in ("anyOf", "oneOf", "allOf"))
        parts = [part for listed in lists if isinstance(listed, list) for part in listed]
        if isinstance(reference := each.get("$ref"), str):
            target: Any = root
            for step in reference.split("/")[1:]:
                target = target.get(step) if isinstance(target, dict) else None
            parts.append(target)
        found += [part for part in parts if isinstance(part, dict)]
    return found


def _stated_types(schema: dict[str, Any]) -> list[Any]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list):
        return list(map(type_of, values))
    stated = schema.get("type", [])
    names = [
        *(stated if isinstance(stated, list) else [stated]),
        *["null"] * ("nullable" in schema),
    ]
    return ["number" if name == "integer" else name for name in names]
