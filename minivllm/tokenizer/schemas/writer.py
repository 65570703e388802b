"""Write branches as a schema for llguidance, and collect the keywords that it does not enforce."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

from minivllm.tokenizer.schemas.algebra import Branches, Cycle
from minivllm.tokenizer.schemas.branch import ANYTHING, Branch, Gap, Term
from minivllm.tokenizer.schemas.compiler import Budget, Json
from minivllm.tokenizer.schemas.objects import ObjectWriter
from minivllm.tokenizer.schemas.reader import Reader
from minivllm.tokenizer.schemas.scalars import Report, counts, scalar_schema

MAX_DEPTH = 8  # deeper subschemas go to `$defs`, as llguidance reads only so many levels of JSON
SHORT_ENUM = 8
MAX_ARRAYS = 400  # that `uniqueItems` may be spelt out as


class Writer:
    def __init__(self, reader: Reader, budget: Budget, strict: bool) -> None:
        self.gaps: list[Gap] = []
        self._reader = reader
        self._budget = budget
        self._strict = strict
        self._written: dict[Term, Json | bool | None] = {}  # None while it is being written
        self._defined: dict[Term, str] = {}
        self._undefined: list[Term] = []

    def root(self, branches: Branches) -> Json | bool:
        # The options of a union share their parts, so each part is defined and none is in place.
        is_union = sum(each.kind == "object" for each in branches) > 1
        schema = self._any_of(branches, "#", MAX_DEPTH if is_union else 0)
        definitions = {}
        while self._undefined:
            term = self._undefined.pop()
            definitions[self._defined[term]] = self._any_of(self.read(term), _pointer(term), 0)
        return schema | {"$defs": definitions} if definitions and type(schema) is dict else schema

    def read(self, term: Term) -> Branches:
        try:
            branches = self._reader.read(term)
        except Cycle as cycle:
            cause = "it leads back to itself, so no text can satisfy it"
            return [each.with_gap(Gap("$ref", str(cycle), cause)) for each in ANYTHING]
        if not self._strict:
            return branches
        # A property that must not be an integer, say, can be of any other type, but no fraction.
        lax = {Gap("not", node.pointer) for node, positive in term if not positive}
        return [each for each in branches if lax.isdisjoint(each.gaps)] or branches

    def _subschema(self, term: Term, depth: int) -> Json | bool:
        """A large subschema is written in place once. Later uses refer to a definition."""
        self._budget.spend()
        if not term:
            return True
        if term not in self._written:
            branches = self.read(term)
            self._written[term] = None
            if depth <= MAX_DEPTH or not any(map(_is_large, branches)):
                self._written[term] = schema = self._any_of(branches, _pointer(term), depth)
                return schema
        if (known := self._written[term]) is not None and not _has_parts(known):
            return known
        if term not in self._defined:
            self._defined[term] = str(len(self._defined))
            self._undefined.append(term)
        return {"$ref": f"#/$defs/{self._defined[term]}"}

    def _any_of(self, branches: Branches, pointer: str, depth: int) -> Json | bool:
        if tuple(branches) == ANYTHING:
            return True
        options = [each for branch in branches if (each := self._branch(branch, pointer, depth))]
        return {"anyOf": options} if len(options) > 1 else bool(options) and options[0]

    def _branch(self, branch: Branch, pointer: str, depth: int) -> Json | bool:
        self._budget.spend(1 + len(branch.values or ()) // 20)
        gaps = list(branch.gaps)

        def report(keyword: str, cause: str) -> None:
            gaps.append(Gap(keyword, pointer, cause))

        write = functools.partial(self._subschema, depth=depth + 1)
        if branch.kind == "object":
            schema = ObjectWriter(self._reader, self._budget, write, report).schema(branch)
        elif branch.kind == "array":
            schema = self._array(branch, write, report)
        else:
            schema = scalar_schema(branch, self._budget, report)
        if schema:  # else nothing can get through them
            self.gaps += gaps
        return schema

    def _array(
        self, branch: Branch, write: Callable[[Term], Json | bool], report: Report
    ) -> Json | bool:
        items = [*map(write, branch.prefix), write(branch.rest)]
        most = min(branch.most, items.index(False) if False in items else math.inf)
        if most < branch.fewest:
            return False
        if branch.unique and most > 1:
            if (arrays := self._distinct(branch, most)) is not None:
                return bool(arrays) and {"type": "array", "enum": arrays}
            report("uniqueItems", "the items are not of a short enum")
        schema: Json = {"type": "array", **counts(branch, "Items"), "items": items.pop()}
        return schema | {"prefixItems": items} if items else schema

    def _distinct(self, branch: Branch, most: float) -> list[tuple[Any, ...]] | None:
        """Return every array of distinct items, or None if they cannot be listed."""
        items = self.read(branch.rest)
        if branch.prefix or any(each != Branch(each.kind, values=each.values) for each in items):
            return None
        if any(each.values is None for each in items):
            return None
        distinct = {(each.kind, value): value for each in items for value in each.values or ()}
        lengths = range(branch.fewest, int(min(most, len(distinct))) + 1)
        arrays = (each for n in lengths for each in itertools.permutations(distinct.values(), n))
        found = list(itertools.islice(arrays, MAX_ARRAYS + 1))
        self._budget.spend(sum(map(len, found)))
        return found if len(found) <= MAX_ARRAYS else None


def _pointer(term: Term) -> str:
    return term[0][0].pointer


def _is_large(branch: Branch) -> bool:
    return bool(branch.members or branch.prefix or branch.rest)


def _has_parts(schema: Json | bool) -> bool:
    if isinstance(schema, bool):
        return False
    parts = schema.keys() & {"anyOf", "allOf", "items", "properties", "pattern"}
    return bool(parts) or len(schema.get("enum", ())) > SHORT_ENUM
