"""Write a branch of nulls, booleans, numbers or strings for llguidance."""

import math
from collections.abc import Callable

from minivllm.tokenizer.schemas.branch import Branch
from minivllm.tokenizer.schemas.compiler import UNSATISFIABLE, Budget, Json

Report = Callable[[str, str], None]  # takes a keyword that is not enforced, and the cause

EXACT = 2**53  # llguidance holds numbers as doubles,
LARGEST = 9.2e18  # and the whole part of a bound in 64 bits
LONGEST = 2**31 - 1  # more characters, items or properties than any reply has


def scalar_schema(
    branch: Branch, budget: Budget, report: Report, narrow: bool = True
) -> Json | bool:
    """Return False if no value fits. With `narrow`, a huge bound moves inwards, else it goes."""
    schema: Json = {"type": "integer" if 1 in branch.steps else branch.kind}
    if branch.values is not None:
        if branch.kind == "number" and any(abs(each) > EXACT for each in branch.values):
            report("enum", "a number is beyond 2**53")
        elif branch.kind != "null":
            schema["enum"] = list(branch.values)
    parts = _number_parts(branch, narrow) if branch.kind == "number" else _string_parts(branch)
    for part in parts:
        if None in part.values():
            report(next(iter(part)), "it cannot be expressed")
    parts = [part for part in parts if None not in part.values()]
    if not parts and not branch.steps:
        return schema
    error = budget.compile_error(whole := _joined(schema, parts))
    if not error or error.startswith(UNSATISFIABLE):
        return not error and whole
    for part in parts:  # keep those that compile
        if error := budget.compile_error(trial := _joined(schema, [part])):
            report(next(iter(part)), error)
        else:
            schema = trial
    return schema


def counts(branch: Branch, unit: str) -> Json:
    """Return the keywords for a branch's bounds, such as `minItems` for the unit "Items"."""
    low = {f"min{unit}": branch.fewest} if branch.fewest else {}
    return low | ({f"max{unit}": int(branch.most)} if branch.most < LONGEST else {})


def _joined(schema: Json, parts: list[Json]) -> Json:
    schema = dict(schema)
    for part in parts:
        if part.keys() & schema.keys():
            schema["allOf"] = [*schema.get("allOf", ()), part]
        else:
            schema |= part
    return schema


def _string_parts(branch: Branch) -> list[Json]:
    parts: list[Json] = [{key: value} for key, value in counts(branch, "Length").items()]
    parts += [{"format": name} for name in branch.formats]
    return parts + [{"pattern": each.regex()} for each in branch.patterns]


def _number_parts(branch: Branch, narrow: bool) -> list[Json]:
    parts: list[Json] = [{"multipleOf": step} for step in branch.steps if step != 1]
    for keyword, bound, sign in (
        ("exclusiveMinimum" if branch.low[1] else "minimum", branch.low[0], -1),
        ("maximum" if branch.high[1] else "exclusiveMaximum", branch.high[0], 1),
    ):
        if abs(bound) <= EXACT:
            parts.append({keyword: bound})
        elif narrow and math.isfinite(bound):
            inward = min(sign * bound - 4 * math.ulp(bound), LARGEST)
            parts.append({keyword: sign * inward if inward >= -LARGEST else None})
    return parts
