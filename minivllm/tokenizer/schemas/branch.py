"""A schema's normal form: a list of branches, each with one JSON type and plain constraints."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from minivllm.tokenizer.schemas.document import Node
from minivllm.tokenizer.schemas.patterns import Pattern

# Subschemas that a value must match (True) or must not (False). They are read only when needed,
# which lets a schema refer to itself.
Term = tuple[tuple[Node, bool], ...]
NOTHING: Term = ((Node(False), True),)


class Gap(NamedTuple):
    """A keyword that is not enforced."""

    keyword: str
    pointer: str
    cause: str = ""

    def __str__(self) -> str:
        text = f"{self.keyword} at {self.pointer[:200]}"
        return f"{text} ({self.cause[:300]})" if self.cause else text


class Members(NamedTuple):
    """What one subschema says of an object's values."""

    properties: dict[str, Term]
    patterns: dict[str, Term]  # by regex
    others: Term | None = None  # None if it is silent
    evaluates: bool = True  # whether `unevaluatedProperties` counts them


@dataclass(frozen=True)
class Branch:
    """Bounds are on a number, or on the count of characters, items or properties."""

    kind: str  # an integer is a "number" with a step of 1
    low: tuple[float, bool] = (-math.inf, False)  # with whether it is exclusive
    high: tuple[float, bool] = (math.inf, True)  # with whether it is inclusive
    values: tuple[Any, ...] | None = None  # if only these scalars are allowed
    steps: tuple[float, ...] = ()
    patterns: tuple[Pattern, ...] = ()
    formats: tuple[str, ...] = ()
    prefix: tuple[Term, ...] = ()
    rest: Term = ()  # of the items after the prefix
    unique: bool = False
    evaluated_items: float = 0
    members: tuple[Members, ...] = ()
    required: tuple[str, ...] = ()
    names: Term = ()
    alternative: bool = False  # whether it is one of several in an `anyOf` that may all match
    gaps: tuple[Gap, ...] = ()

    @property
    def fewest(self) -> int:
        return int(max(self.low[0] + self.low[1], 0))

    @property
    def most(self) -> float:
        return self.high[0] - (not self.high[1])

    def item(self, index: int) -> Term:
        return self.prefix[index] if index < len(self.prefix) else self.rest

    def listed(self) -> tuple[str, ...]:
        """Return the properties that it mentions, in the order in which they are written."""
        return union(*(tuple(each.properties) for each in self.members), self.required)

    def with_gap(self, gap: Gap) -> "Branch":
        return replace(self, gaps=union(self.gaps, (gap,)))


ANYTHING = (
    Branch("null", values=(None,)),
    Branch("boolean", values=(True, False)),
    *map(Branch, ("number", "string", "array", "object")),
)


def term(node: Node) -> Term:
    if node.value is False:
        return NOTHING
    return () if node.value is True or node.value == {} else ((node, True),)


def union(*parts: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(each for part in parts for each in part))


def intersect(a: Branch, b: Branch) -> Branch | None:
    """Return None if it is plain that no value is in both."""
    if a.kind != b.kind:
        return None
    values = b.values if a.values is None else a.values
    if a.values is not None and b.values is not None:
        values = tuple(filter(set(b.values).__contains__, a.values))
    longer = max(len(a.prefix), len(b.prefix))
    both = Branch(
        kind=a.kind,
        low=max(a.low, b.low),
        high=min(a.high, b.high),
        values=values,
        steps=union(a.steps, b.steps),
        patterns=union(a.patterns, b.patterns),
        formats=union(a.formats, b.formats),
        prefix=tuple(union(a.item(i), b.item(i)) for i in range(longer)),
        rest=union(a.rest, b.rest),
        unique=a.unique or b.unique,
        evaluated_items=max(a.evaluated_items, b.evaluated_items),
        members=a.members + b.members,
        required=union(a.required, b.required),
        names=union(a.names, b.names),
        alternative=a.alternative or b.alternative,
        gaps=union(a.gaps, b.gaps),
    )
    return None if _contradicts_itself(both) else both


def _contradicts_itself(branch: Branch) -> bool:
    if branch.values == () or branch.low >= branch.high:
        return True
    if branch.kind != "number" and max(branch.fewest, len(branch.required)) > branch.most:
        return True
    if any(each.negated() in branch.patterns for each in branch.patterns):
        return True
    return any(
        each.properties.get(name) == NOTHING for each in branch.members for name in branch.required
    )
