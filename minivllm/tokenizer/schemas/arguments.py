"""What sets a tool's schema apart: it is of an object, and its root lists the arguments."""

from dataclasses import replace

from minivllm.tokenizer.schemas.algebra import Branches
from minivllm.tokenizer.schemas.branch import NOTHING, Branch, Members, Term
from minivllm.tokenizer.schemas.compiler import Json, compile_error

MAX_INTERSECTIONS = 400  # llguidance compiles each property anew for each option


def argument_branches(branches: Branches) -> Branches:
    return [_closed(each) for each in branches if each.kind == "object"]


def with_listed_arguments(schema: Json, strict: bool) -> tuple[Json, list[str]]:
    """Give a union of objects the `properties` and `required` that hold for all its options.

    If llguidance cannot have both, a strict schema keeps the union, and another keeps the list.
    Also return what is passed over.
    """
    if not (options := schema.get("anyOf")):
        return {"properties": {}, "required": []} | schema, []
    names = dict.fromkeys(name for each in options for name in each.get("properties", ()))
    shared = {name: _any_value(options, name) for name in names}
    listed = {key: value for key, value in schema.items() if key != "anyOf"} | {
        "type": "object",
        "properties": shared,
        "required": [n for n in names if all(n in each.get("required", ()) for each in options)],
        "additionalProperties": any(map(_takes_others, options)),
    }
    both = listed | {"anyOf": [_without(shared, each) for each in options]}
    if len(options) * len(names) <= MAX_INTERSECTIONS and not compile_error(both):
        return both, []
    if strict:
        return {"type": "object"} | schema, []
    return listed, ["which arguments go together (there are too many combinations)"]


def _takes_others(option: Json) -> bool:
    return "patternProperties" in option or option.get("additionalProperties") is not False


def _without(shared: Json, option: Json) -> Json:
    """Do not say twice what the root says: llguidance cannot intersect recursive schemas."""
    own = option.get("properties", {})
    return option | {"properties": {k: v == shared[k] or v for k, v in own.items()}}


def _any_value(options: list[Json], name: str) -> Json | bool:
    values = []
    for option in options:
        others = "patternProperties" in option or option.get("additionalProperties", True)
        value = option.get("properties", {}).get(name, others)
        if value is True:
            return True
        if value and value not in values:
            values.append(value)
    return {"anyOf": values} if len(values) > 1 else bool(values) and values[0]


def _closed(branch: Branch) -> Branch:
    """A function that lists its arguments, and says nothing of others, takes none."""
    stated = [each for each in branch.members if each.evaluates]
    names: dict[str, Term] = {name: () for each in stated for name in each.properties}
    hints_at_others = (
        branch.names
        or branch.fewest > len(names)
        or not names.keys() >= set(branch.required)
        or any(each.patterns or each.others is not None for each in branch.members)
        or branch.gaps  # a keyword that is passed over may list more
    )
    if hints_at_others or not stated:
        return branch
    return replace(branch, members=(*branch.members, Members(names, {}, NOTHING)))
