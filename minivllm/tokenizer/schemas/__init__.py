"""JSON schemas as people's tools write them, turned into schemas that llguidance enforces.

`Reader` brings a schema to a normal form with no negation or intersection left in it, and `Writer`
spells that out. What either cannot express is a `Gap`: the result then allows more, never less.
"""

import functools
import json
from typing import Any, NamedTuple

from minivllm.errors import RequestError
from minivllm.tokenizer.schemas.arguments import argument_branches, with_listed_arguments
from minivllm.tokenizer.schemas.branch import term
from minivllm.tokenizer.schemas.compiler import Budget, Json, TooComplex, compile_error, json_rule
from minivllm.tokenizer.schemas.document import Document
from minivllm.tokenizer.schemas.reader import Reader
from minivllm.tokenizer.schemas.writer import Writer
from minivllm.utils.logs import log
from minivllm.wire.messages import Schema

__all__ = ["enforceable", "json_rule"]

ANY_ARGUMENTS: Json = {"type": "object", "properties": {}, "required": []}
SHORT_TEXT = 16_000  # characters
CACHED_SHORT, CACHED_LONG = 1024, 32  # an agent sends all its tools again at every turn
NAMED_GAPS = 5


class Rewritten(NamedTuple):
    schema: Json
    gaps: list[str]


class Refused(Exception):
    """Its text completes "the schema ..."."""


def enforceable(schema: Schema, tool: str | None = None) -> dict[str, Any]:
    """Return a schema that llguidance compiles. Each `$ref` in it is to its root's `$defs`.

    A strict one allows nothing that the original forbids. A tool that is not strict never fails.
    """
    cached = _cached_short if len(schema.text) <= SHORT_TEXT else _cached_long
    text, refusal = cached(schema.text, schema.strict, tool)
    if refusal and tool is None:
        raise RequestError(f"the schema {refusal}", "invalid_schema", schema.param)
    if refusal:
        raise RequestError(f"the schema of the tool {tool!r} {refusal}", "invalid_schema", "tools")
    return dict(json.loads(text))


def _outcome(text: str, strict: bool, tool: str | None) -> tuple[str, str]:
    """Return the new schema as JSON, or else why there is none."""
    try:
        schema, gaps = _best_effort(text, strict, tool is not None)
    except Refused as refusal:
        return "", str(refusal)
    if strict and gaps:
        return "", f'cannot be enforced: {_listed(gaps)}. With "strict": false that is passed over'
    if gaps:
        about = {} if tool is None else {"tool": tool}
        log.info("part of a schema is not enforced", **about, passed_over=_listed(gaps))
    return json.dumps(schema), ""


_cached_short = functools.lru_cache(CACHED_SHORT)(_outcome)
_cached_long = functools.lru_cache(CACHED_LONG)(_outcome)


def _best_effort(text: str, strict: bool, is_tool: bool) -> Rewritten:
    gaps: list[str] = []
    for skeleton in (False, True):
        try:
            schema, more = _rewrite(text, strict, is_tool, skeleton)
            return Rewritten(schema, gaps + more)
        except (TooComplex, RecursionError) as error:
            cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
            gaps = [f"all of it ({cause})" if skeleton else f"patterns and conditions ({cause})"]
            if strict:
                raise Refused(f"cannot be enforced: {cause}") from None
        except Refused as refusal:
            if strict or not is_tool:
                raise
            return Rewritten(ANY_ARGUMENTS, [f"all of it (it {refusal})"])
    return Rewritten(ANY_ARGUMENTS if is_tool else {}, gaps)


def _rewrite(text: str, strict: bool, is_tool: bool, skeleton: bool) -> Rewritten:
    try:
        document = Document(json.loads(text))
    except ValueError as error:
        raise Refused(f"is not JSON: {error}") from None
    budget = Budget()
    reader = Reader(document, budget, skeleton)
    writer = Writer(reader, budget, strict)
    branches = writer.read(term(document.root))
    written = writer.root(argument_branches(branches) if is_tool else branches)
    if reader.invalid and (strict or not is_tool):
        raise Refused(f"is not valid: {reader.invalid[0]}")
    if written is False:
        raise Refused(f"is unsatisfiable: no {'object' if is_tool else 'value'} fits it")
    schema = {} if written is True else written
    if objection := compile_error(schema):
        raise TooComplex(objection)
    gaps = list(map(str, dict.fromkeys(reader.invalid + writer.gaps)))
    schema, more = with_listed_arguments(schema, strict) if is_tool else (schema, [])
    return Rewritten(schema, gaps + more)


def _listed(gaps: list[str]) -> str:
    more = f"; and {len(gaps) - NAMED_GAPS} more" if len(gaps) > NAMED_GAPS else ""
    return "; ".join(gaps[:NAMED_GAPS]) + more
