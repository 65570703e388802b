"""Turn subschemas into branches, by working out `$ref`, `allOf`, `oneOf`, `not` and the like."""

import functools
from collections.abc import Callable
from dataclasses import replace

from minivllm.tokenizer.schemas.algebra import Algebra, Branches, Cycle, TooManyBranches
from minivllm.tokenizer.schemas.branch import ANYTHING, NOTHING, Branch, Gap, Members, Term, term
from minivllm.tokenizer.schemas.compiler import Budget, Json
from minivllm.tokenizer.schemas.document import Document, Node
from minivllm.tokenizer.schemas.keywords import TYPES, typed_branches, value_branches
from minivllm.tokenizer.schemas.unevaluated import bind_unevaluated
from minivllm.tokenizer.schemas.validity import CHECKS

# What a skeleton leaves out. It also takes `oneOf` for `anyOf`.
COSTLY = {"pattern", "patternProperties", "propertyNames", "uniqueItems", "not", "if"}
COSTLY |= {"dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"}


class Reader:
    def __init__(self, document: Document, budget: Budget, skeleton: bool) -> None:
        self.algebra = Algebra(self.read, budget)
        self.invalid: list[Gap] = []  # keywords with values that no schema may give them
        self._document = document
        self._budget = budget
        self._skeleton = skeleton
        self._read: dict[Term, Branches] = {}
        self._reading: set[Term] = set()

    def read(self, subschemas: Term) -> Branches:
        subschemas = tuple(sorted(subschemas, key=lambda each: not each[1]))  # negations last
        if subschemas in self._reading:
            raise Cycle(subschemas[0][0].pointer)
        if subschemas not in self._read:
            self._budget.spend()
            self._reading.add(subschemas)
            try:
                self._read[subschemas] = self._read_term(subschemas)
            finally:
                self._reading.remove(subschemas)
        return self._read[subschemas]

    def _node(self, node: Node) -> Branches:
        return self.read(((node, True),))

    def _read_term(self, subschemas: Term) -> Branches:
        if len(subschemas) == 1 and subschemas[0][1]:
            return self._read_node(subschemas[0][0])
        found: Branches = ANYTHING
        for node, positive in subschemas:
            step = self._and if positive else self._not
            found = _attempt(step, found, node, Gap("allOf" if positive else "not", node.pointer))
        return found

    def _read_node(self, node: Node) -> Branches:
        if isinstance(node.value, bool):
            return ANYTHING if node.value else ()
        schema = self._keywords(node)
        found: Branches = typed_branches(node, schema, self._budget)
        steps: dict[str, Callable[[Branches, Node], Branches]] = {
            "const": lambda found, _: self._among(found, [node["const"]]),
            "enum": lambda found, _: self._among(found, node["enum"].children()),
            "$ref": self._ref,
            "allOf": lambda found, _: functools.reduce(self._and, node["allOf"].children(), found),
            "anyOf": lambda found, _: self._any_of(found, self._options(node, "anyOf")),
            "oneOf": self._one_of,
            "not": lambda found, _: self._not(found, node["not"], Gap("not", node.pointer)),
            "if": self._if,
        }
        for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
            steps[keyword] = functools.partial(self._dependencies, keyword)
        for keyword in ("$dynamicRef", "$recursiveRef"):
            found = _marked(found, Gap(keyword, node.pointer)) if keyword in schema else found
        for keyword in filter(schema.__contains__, steps):
            found = _attempt(steps[keyword], found, node, Gap(keyword, node.pointer))
        found = [bind_unevaluated(each, node, schema) for each in found]
        return [*found, TYPES["null"]] if schema.get("nullable") else found

    def _keywords(self, node: Node) -> Json:
        """Return the node's valid keywords, and note the others."""
        if not isinstance(given := node.value, dict):
            self.invalid.append(Gap("the value", node.pointer, "a schema is an object or boolean"))
            return {}
        if "$ref" in given and self._document.ref_hides_siblings:
            given = {"$ref": given["$ref"]}
        schema = {}
        for key in filter(CHECKS.__contains__, given):
            if CHECKS[key](given[key]):
                schema[key] = given[key]
            else:
                self.invalid.append(Gap(key, node.pointer, f"Invalid {key}: {given[key]}"))
        if self._skeleton and "patternProperties" in schema:
            schema.pop("additionalProperties", None)
        return {k: v for k, v in schema.items() if not (self._skeleton and k in COSTLY)}

    def _and(self, found: Branches, node: Node) -> Branches:
        own = self._node(node)
        return own if found is ANYTHING else self.algebra.intersect(found, own)

    def _not(self, found: Branches, node: Node, gap: Gap | None = None) -> Branches:
        return self.algebra.subtract(found, self._node(node), gap or Gap("not", node.pointer))

    def _among(self, found: Branches, values: list[Node]) -> Branches:
        return self.algebra.intersect(found, value_branches(values))

    def _ref(self, found: Branches, node: Node) -> Branches:
        if target := self._document.resolve(node):
            return self._and(found, target)
        return _marked(found, Gap("$ref", node.pointer, f"{node.value['$ref']} is not in it"))

    def _any_of(self, found: Branches, options: list[Branches]) -> Branches:
        found = self.algebra.intersect(found, [each for option in options for each in option])
        kinds = [each.kind for each in found]
        shared = {kind for kind in ("array", "object") if kinds.count(kind) > 1}
        return [replace(each, alternative=True) if each.kind in shared else each for each in found]

    def _one_of(self, found: Branches, node: Node) -> Branches:
        options = self._options(node, "oneOf")
        if self._skeleton:
            return self._any_of(found, options)
        gap = Gap("oneOf", node.pointer, "its options overlap")
        chosen: list[Branch] = []
        for index, option in enumerate(options):
            own = self.algebra.intersect(found, option)
            others = [each for i, other in enumerate(options) if i != index for each in other]
            try:
                chosen += self.algebra.subtract(own, others, gap)
            except TooManyBranches:
                chosen += _marked(own, gap)
        return chosen

    def _options(self, node: Node, keyword: str) -> list[Branches]:
        """With OpenAPI's discriminator, an object names its option in one property."""
        options = node[keyword].children()
        match node.value.get("discriminator"):
            case {"propertyName": str(name), **more}:
                mapping = given if isinstance(given := more.get("mapping"), dict) else {}
                return [self._tagged(option, name, mapping) for option in options]
        return [self._node(option) for option in options]

    def _tagged(self, option: Node, name: str, mapping: Json) -> Branches:
        ref = option.value.get("$ref") if isinstance(option.value, dict) else None
        title = ref.rpartition("/")[2] if isinstance(ref, str) else None
        tags = [tag for tag, target in mapping.items() if title and target in (ref, title)]
        value = term(Node({"enum": tags or [title]}, option.pointer)) if title else ()
        found = []
        for each in self._node(option):
            if each.kind == "object":
                own = self.read(self.algebra.value_of(each, name))
                settled = all(tag.values is not None for tag in own)  # as pydantic's are
                members = () if settled else (Members({name: value}, {}),)
                tag = Branch("object", members=members, required=(name,))
                found += list(self.algebra.intersect([each], [tag]))
            else:
                found.append(each)
        return found

    def _if(self, found: Branches, node: Node) -> Branches:
        if not node.value.keys() & {"then", "else"}:  # it only evaluates, for `unevaluated...`
            return [replace(each, alternative=True) for each in found]
        met = self._and(found, node["if"])
        unmet = self._not(found, node["if"], Gap("if", node.pointer))
        met = self._and(met, node["then"]) if "then" in node.value else met
        return [*met, *(self._and(unmet, node["else"]) if "else" in node.value else unmet)]

    def _dependencies(self, keyword: str, found: Branches, node: Node) -> Branches:
        for name, needed in node.value[keyword].items():
            if isinstance(needed, list):
                met: Branches = [Branch("object", required=tuple(needed))]
            else:
                met = self._node(node[keyword][name])
            met = self.algebra.intersect([Branch("object", required=(name,))], met)
            absent = Branch("object", members=(Members({name: NOTHING}, {}, evaluates=False),))
            others = [each for each in ANYTHING if each.kind != "object"]
            found = self.algebra.intersect(found, [*others, absent, *met])
        return found


def _attempt(
    step: Callable[[Branches, Node], Branches], found: Branches, node: Node, gap: Gap
) -> Branches:
    try:
        return step(found, node)
    except TooManyBranches:
        return _marked(found, gap._replace(cause="it has too many combinations"))


def _marked(found: Branches, gap: Gap) -> Branches:
    return [each.with_gap(gap) for each in found]
