"""Intersection and difference of lists of branches. All negation comes down to `_outside`."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from minivllm.tokenizer.schemas.branch import NOTHING, Branch, Gap, Members, Term, intersect, union
from minivllm.tokenizer.schemas.compiler import Budget
from minivllm.tokenizer.schemas.patterns import exactly
from minivllm.tokenizer.schemas.scalars import scalar_schema

Branches = Sequence[Branch]

MAX_BRANCHES = 300  # beyond those of the larger operand
LOOK_DEPTH = 3  # how far into required properties and items to look for a contradiction


class Cycle(Exception):
    """A subschema is needed in order to read that same subschema."""


class TooManyBranches(Exception):
    pass


class Algebra:
    def __init__(self, read: Callable[[Term], Branches], budget: Budget) -> None:
        self._read = read
        self._budget = budget

    def intersect(self, left: Branches, right: Branches) -> Branches:
        found = []
        for a in left:
            for b in (each for each in right if each.kind == a.kind):
                self._budget.spend(1 + _size(a, b) // 20)
                if both := intersect(a, b):
                    found.append(both)
            if len(found) > MAX_BRANCHES + max(len(left), len(right)):
                raise TooManyBranches
        return found

    def subtract(self, left: Branches, right: Branches, gap: Gap) -> Branches:
        """A branch is marked with `gap` if it keeps values that should have gone."""
        limit = MAX_BRANCHES + len(left)
        for removed in right:
            left = [part for each in left for part in self._minus(each, removed, gap)]
            if len(left) > limit:
                raise TooManyBranches
        return left

    def value_of(self, branch: Branch, name: str) -> Term:
        """Return all that a branch demands of one property's value."""
        terms = []
        for each in branch.members:
            own = [value for regex, value in each.patterns.items() if self.matches(regex, name)]
            own += [each.properties[name]] if name in each.properties else []
            terms += own or [each.others or ()]
        return NOTHING if NOTHING in terms else union(*terms)

    def matches(self, regex: str, text: str) -> bool:
        trial = {"type": "string", "const": text, "pattern": regex}
        return not self._budget.is_unsatisfiable(trial)

    def _minus(self, branch: Branch, removed: Branch, gap: Gap) -> Branches:
        if all(map(self._is_empty, self.intersect([branch], [removed]))):
            return [branch]
        outside = list(self._outside(branch, removed))
        if None in outside or removed.gaps:
            return [branch.with_gap(removed.gaps[0] if removed.gaps else gap)]
        parts = self.intersect([branch], [each for each in outside if each])
        return [part for part in parts if not self._is_empty(part)]

    def _outside(self, branch: Branch, removed: Branch) -> Iterator[Branch | None]:
        """Yield each way for a value of `branch` to break a constraint of `removed`.

        None is a way that no branch can express.
        """
        free = Branch(branch.kind)
        if removed.low > branch.low:
            yield replace(free, high=removed.low)
        if removed.high < branch.high:
            yield replace(free, low=removed.high)
        if removed.values is not None:
            yield from _other_values(branch, removed)
        for pattern in removed.patterns:
            yield replace(free, patterns=(pattern.negated(),))
        if removed.unique > branch.unique and branch.most > 1:
            yield None
        for field in ("steps", "formats", "names"):
            if not set(getattr(removed, field)) <= set(getattr(branch, field)):
                yield None
        yield from _other_items(branch, removed)
        yield from self._other_properties(branch, removed)

    def _other_properties(self, branch: Branch, removed: Branch) -> Iterator[Branch | None]:
        for name in removed.required:
            yield _with_property(name, NOTHING)
        for name in union(removed.listed(), branch.listed()):
            for broken in _negations(self.value_of(removed, name)):
                yield replace(_with_property(name, broken), required=(name,))
        closed = any(each.others == NOTHING and not each.patterns for each in branch.members)
        if not closed and any(each.others or each.patterns for each in removed.members):
            yield None

    def _is_empty(self, branch: Branch, depth: int = LOOK_DEPTH) -> bool:
        """Return True only if it is certain that no value is in the branch."""
        self._budget.spend()
        if branch.kind not in ("array", "object"):
            return scalar_schema(branch, self._budget, lambda *_: None, narrow=False) is False
        terms = [self.value_of(branch, name) for name in branch.required]
        terms += map(branch.item, range(min(branch.fewest, len(branch.prefix) + 1)))
        for term in sorted(filter(None, terms), key=_tags_first) if depth else ():
            with contextlib.suppress(Cycle):
                if all(self._is_empty(each, depth - 1) for each in self._read(term)):
                    return True
        return False


def _size(*branches: Branch) -> int:
    return sum(
        len(part)
        for each in branches
        for part in (each.values or (), each.prefix, each.required, each.members, each.patterns)
    )


def _tags_first(term: Term) -> int:
    """The options of a union are told apart soonest by their constants."""
    tags = [node for node, _ in term if isinstance(node.value, dict)]
    return -sum("const" in each.value or "enum" in each.value for each in tags)


def _negations(term: Term) -> list[Term]:
    return [()] if term == NOTHING else [((node, not positive),) for node, positive in term]


def _with_property(name: str, value: Term) -> Branch:
    return Branch("object", members=(Members({name: value}, {}, evaluates=False),))


def _other_values(branch: Branch, removed: Branch) -> Iterator[Branch]:
    values = removed.values or ()
    if branch.values is not None:
        gone = set(values)
        yield Branch(branch.kind, values=tuple(v for v in branch.values if v not in gone))
    elif branch.kind == "string":
        yield Branch("string", patterns=tuple(exactly(each).negated() for each in values))
    else:
        ends = sorted(values)
        lows = [(-math.inf, False), *((each, True) for each in ends)]
        highs = [*((each, False) for each in ends), (math.inf, True)]
        yield from (Branch("number", *bounds) for bounds in zip(lows, highs, strict=True))


def _other_items(branch: Branch, removed: Branch) -> Iterator[Branch | None]:
    count = len(removed.prefix)
    if removed.rest == NOTHING:
        yield Branch("array", low=(count, True))
    elif removed.rest and branch.most > MAX_BRANCHES:
        yield None
    elif removed.rest:
        count = int(branch.most)
    for index in range(count):
        for broken in _negations(removed.item(index)):
            yield Branch("array", low=(index, True), prefix=(*[()] * index, broken))
