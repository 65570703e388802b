"""Read the keywords that constrain a value directly. Each group of them gives branches."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from minivllm.tokenizer.schemas.branch import (
    ANYTHING,
    NOTHING,
    Branch,
    Gap,
    Members,
    Term,
    term,
    union,
)
from minivllm.tokenizer.schemas.compiler import Budget, Json
from minivllm.tokenizer.schemas.document import Node
from minivllm.tokenizer.schemas.patterns import MAX_LENGTH, read_pattern

# Those that llguidance knows. Any other format is an annotation.
FORMATS = ["date-time", "date", "time", "duration"]
FORMATS += ["email", "hostname", "ipv4", "ipv6", "uri", "uuid"]
TYPES = {each.kind: each for each in ANYTHING} | {"integer": Branch("number", steps=(1,))}
SCALARS = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string"}
COUNTED = {"string": "Length", "array": "Items", "object": "Properties"}


def typed_branches(node: Node, schema: Json, budget: Budget) -> list[Branch]:
    """Return a branch for each type that `schema` allows. It has the node's valid keywords."""
    named = schema.get("type", [each.kind for each in ANYTHING])
    branches = []
    for name in dict.fromkeys([named] if isinstance(named, str) else named):
        branch = TYPES[name]
        if branch.kind in COUNTED:
            branch = _counted(branch, schema)
        if branch.kind in READERS:
            branch = READERS[branch.kind](branch, node, schema, budget)
        branches.append(branch)
    return branches


def value_branches(nodes: list[Node]) -> list[Branch]:
    """Return the branches of an `enum` or a `const`."""
    scalars: dict[str, list[Any]] = {}
    for node in nodes:
        if kind := SCALARS.get(type(node.value)):
            scalars.setdefault(kind, []).append(node.value)
    branches = [Branch(kind, values=union(tuple(values))) for kind, values in scalars.items()]
    return branches + [_constant(node) for node in nodes if type(node.value) not in SCALARS]


def _constant(node: Node) -> Branch:
    parts = [term(Node({"const": each.value}, each.pointer)) for each in node.children()]
    if isinstance(node.value, list):
        return Branch("array", (len(parts), False), (len(parts), True), prefix=tuple(parts))
    members = Members(dict(zip(node.value, parts, strict=True)), {}, NOTHING, evaluates=False)
    return Branch("object", members=(members,), required=tuple(node.value))


def _counted(branch: Branch, schema: Json) -> Branch:
    low = schema.get(f"min{COUNTED[branch.kind]}") or -math.inf
    high = schema.get(f"max{COUNTED[branch.kind]}", math.inf)
    return replace(branch, low=(low, False), high=(high, True))


def _number(branch: Branch, node: Node, schema: Json, budget: Budget) -> Branch:
    """In draft 4, an exclusive bound is a switch on the other one."""
    above, below = schema.get("exclusiveMinimum"), schema.get("exclusiveMaximum")
    low = (schema["minimum"], above is True) if "minimum" in schema else branch.low
    high = (schema["maximum"], below is not True) if "maximum" in schema else branch.high
    if above is not None and not isinstance(above, bool):
        low = max(low, (above, True))
    if below is not None and not isinstance(below, bool):
        high = min(high, (below, False))
    steps = (schema["multipleOf"],) if "multipleOf" in schema else ()
    return replace(branch, low=low, high=high, steps=union(branch.steps, steps))


def _string(branch: Branch, node: Node, schema: Json, budget: Budget) -> Branch:
    if len(source := schema.get("pattern", "")) > MAX_LENGTH:
        branch = branch.with_gap(Gap("pattern", node.pointer, f"over {MAX_LENGTH} characters"))
    elif source:
        budget.spend(len(source) // 5)
        for pattern in read_pattern(source):
            regex = pattern.regex()
            if regex is None or _refuses(regex, budget):
                branch = branch.with_gap(Gap("pattern", node.pointer, source))
            else:
                branch = replace(branch, patterns=union(branch.patterns, (pattern,)))
    if schema.get("format") in FORMATS and not _at_odds(schema["format"], branch, budget):
        branch = replace(branch, formats=(schema["format"],))
    return branch


def _refuses(regex: str, budget: Budget) -> bool:
    trial = {"type": "string", "pattern": regex}
    return bool(budget.compile_error(trial)) and not budget.is_unsatisfiable(trial)


def _at_odds(name: str, branch: Branch, budget: Budget) -> bool:
    """A pattern outranks a format that it rules out, as with a `time` that has no zone."""
    patterns = [{"pattern": each.regex()} for each in branch.patterns]
    trial = {"type": "string", "format": name, "allOf": patterns}
    return bool(patterns) and budget.is_unsatisfiable(trial)


def _array(branch: Branch, node: Node, schema: Json, budget: Budget) -> Branch:
    old_tuple = isinstance(schema.get("items"), list)
    first, then = ("items", "additionalItems") if old_tuple else ("prefixItems", "items")
    prefix = tuple(map(term, node[first].children())) if first in schema else ()
    branch = replace(
        branch,
        prefix=prefix,
        rest=term(node[then]) if then in schema else (),
        unique=schema.get("uniqueItems", False),
        evaluated_items=math.inf if then in schema else len(prefix),
    )
    if "contains" not in schema:
        return branch
    if schema.get("minContains") == 0 and "maxContains" not in schema:
        return replace(branch, alternative=True)  # it may evaluate any item
    return branch.with_gap(Gap("contains", node.pointer))


def _object(branch: Branch, node: Node, schema: Json, budget: Budget) -> Branch:
    others = term(node["additionalProperties"]) if "additionalProperties" in schema else None
    patterns: dict[str, Term] = {}
    for source, value in _by_name(node, schema, "patternProperties"):
        budget.spend(len(source) // 5)
        parts = read_pattern(source) if len(source) <= MAX_LENGTH else []
        if len(parts) == 1 and not _refuses(regex := "".join(parts[0].tokens), budget):
            patterns[regex] = union(patterns.get(regex, ()), value)
        else:
            branch = branch.with_gap(Gap("patternProperties", node.pointer, source))
            others = ()
    members = Members(dict(_by_name(node, schema, "properties")), patterns, others)
    return replace(
        branch,
        members=(members,) if "properties" in schema or patterns or others is not None else (),
        required=union(tuple(schema.get("required", ()))),
        names=term(node["propertyNames"]) if "propertyNames" in schema else (),
    )


def _by_name(node: Node, schema: Json, keyword: str) -> Iterator[tuple[str, Term]]:
    return ((name, term(node[keyword][name])) for name in schema.get(keyword, ()))


READERS = {"number": _number, "string": _string, "array": _array, "object": _object}
