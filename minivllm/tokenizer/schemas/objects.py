"""Write a branch of objects for llguidance."""

from collections.abc import Callable
from dataclasses import replace

from minivllm.tokenizer.schemas.algebra import Branches
from minivllm.tokenizer.schemas.branch import NOTHING, Branch, Members, Term, union
from minivllm.tokenizer.schemas.compiler import Budget, Json
from minivllm.tokenizer.schemas.patterns import ANY
from minivllm.tokenizer.schemas.reader import Reader
from minivllm.tokenizer.schemas.scalars import LONGEST, Report, counts, scalar_schema

UUID = "^[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$"


class ObjectWriter:
    def __init__(
        self, reader: Reader, budget: Budget, write: Callable[[Term], Json | bool], report: Report
    ) -> None:
        self._reader = reader
        self._budget = budget
        self._write = write
        self._report = report

    def schema(self, branch: Branch) -> Json | bool:
        if branch.names:
            branch = self._with_names(branch)
        values = {name: self._reader.algebra.value_of(branch, name) for name in branch.listed()}
        properties = {name: self._write(value) for name, value in values.items()}
        if any(properties[name] is False for name in branch.required):
            return False
        patterns, others = self._unlisted(branch)
        if others is False and not patterns:
            properties = {name: each for name, each in properties.items() if each is not False}
        schema: Json = {"type": "object"}
        if properties or patterns or others is not True:
            schema |= {"properties": properties, "required": list(branch.required)}
            schema |= {"patternProperties": patterns} if patterns else {}
            schema["additionalProperties"] = others
        return self._counted(schema, branch)

    def _unlisted(self, branch: Branch) -> tuple[Json, Json | bool]:
        """Return the schemas of the other properties: by regex, and for those that match none."""
        plain = union(*(each.others or () for each in branch.members if not each.patterns))
        if (others := self._write(plain)) is False:
            return {}, False
        regexes = union(*(tuple(each.patterns) for each in branch.members))
        trial = {"type": "object", "patternProperties": dict.fromkeys(regexes, True)}
        if len(regexes) > 1 and (error := self._budget.compile_error(trial)):
            self._report("patternProperties", error)
            return {}, others
        if not regexes:
            return {}, others
        terms = {
            regex: union(*(each.patterns.get(regex, each.others or ()) for each in branch.members))
            for regex in regexes
        }
        others = self._write(union(*(each.others or () for each in branch.members)))
        return {regex: self._write(each) for regex, each in terms.items()}, others

    def _counted(self, schema: Json, branch: Branch) -> Json | bool:
        bounds = counts(branch, "Properties")
        closed = schema.get("additionalProperties") is False and "patternProperties" not in schema
        possible = len(schema["properties"]) if closed else LONGEST
        if branch.fewest > possible:
            return False
        if branch.most >= possible:
            bounds.pop("maxProperties", None)
        if branch.fewest <= len(branch.required):
            bounds.pop("minProperties", None)
        elif branch.fewest > len(branch.required) + 1 and not closed:
            self._report("minProperties", "a key could be repeated to reach it")
            bounds["minProperties"] = len(branch.required) + 1
        if not bounds:
            return schema
        if error := self._budget.compile_error(_outline(schema) | bounds):
            self._report(" and ".join(bounds), error)
            return schema
        return schema | bounds

    def _with_names(self, branch: Branch) -> Branch:
        """Say what `propertyNames` does with `properties` and `patternProperties`."""
        names = [each for each in self._reader.read(branch.names) if each.kind == "string"]
        for gap in (gap for each in names for gap in each.gaps):
            self._report("propertyNames", str(gap))
        if Branch("string") in [replace(each, gaps=()) for each in names]:
            return branch
        regexes = [_one_regex(each) for each in names if each.values is None]
        if None in regexes:
            self._report("propertyNames", "its keywords do not come down to one pattern")
            return branch
        given = union(branch.listed(), *(each.values or () for each in names))
        listed = {name: () if self._allows(names, name) else NOTHING for name in given}
        patterns: dict[str, Term] = {"|".join(f"(?:{r})" for r in regexes): ()} if regexes else {}
        return replace(branch, members=(*branch.members, Members(listed, patterns, NOTHING)))

    def _allows(self, names: Branches, name: str) -> bool:
        return any(
            scalar_schema(replace(each, values=(name,)), self._budget, self._report)
            for each in names
            if each.values is None or name in each.values
        )


def _one_regex(branch: Branch) -> str | None:
    regexes = [each.regex() for each in branch.patterns]
    if not regexes:  # Zod gives a format only beside the pattern that defines it
        regexes = [UUID if name == "uuid" else None for name in branch.formats]
    if bounds := counts(branch, "Length"):
        regexes.append(f"^{ANY}{{{branch.fewest},{bounds.get('maxLength', '')}}}$")
    return (regexes or ["^"])[0] if len(regexes) < 2 else None


def _outline(schema: Json) -> Json:
    """Return an object's schema with nothing said of the values, so that it compiles alone."""
    outline = schema | {"additionalProperties": schema.get("additionalProperties") is not False}
    for keyword in schema.keys() & {"properties", "patternProperties"}:
        outline[keyword] = {name: each is not False for name, each in schema[keyword].items()}
    return outline
