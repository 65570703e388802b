"""`unevaluatedProperties` and `unevaluatedItems`, where it is certain what has been evaluated."""

import math
from dataclasses import replace

from minivllm.tokenizer.schemas.branch import Branch, Gap, Members, Term, intersect, term
from minivllm.tokenizer.schemas.compiler import Json
from minivllm.tokenizer.schemas.document import Node


def bind_unevaluated(branch: Branch, node: Node, schema: Json) -> Branch:
    """Within one branch these mean `additionalProperties` and `items`."""
    keyword = {"array": "unevaluatedItems", "object": "unevaluatedProperties"}.get(branch.kind, "")
    seen = [each for each in branch.members if each.evaluates]
    complete = branch.evaluated_items == math.inf or any(each.others is not None for each in seen)
    if keyword not in schema or complete:
        return branch
    if (rest := term(node[keyword])) and (branch.alternative or branch.gaps):
        return branch.with_gap(Gap(keyword, node.pointer))
    if branch.kind == "array":
        added = Branch("array", prefix=((),) * int(branch.evaluated_items), rest=rest)
        added = replace(added, evaluated_items=math.inf)
    else:
        names: dict[str, Term] = {name: () for each in seen for name in each.properties}
        patterns: dict[str, Term] = {regex: () for each in seen for regex in each.patterns}
        added = Branch("object", members=(Members(names, patterns, rest),))
    return intersect(branch, added) or branch  # None only if the branch was empty already
