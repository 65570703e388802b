"""The subschemas of one schema, and where its references lead."""

import contextlib
import functools
import re
from typing import Any
from urllib.parse import unquote, urljoin

ROOT_URI = "https://schema.invalid/"  # only a base for relative ids; nothing is ever fetched
DATA = ("const", "enum", "default", "examples")  # an "$id" inside these is no keyword
BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")


class Node:
    """A place in the schema. There is one object for each, so that work on it can be reused."""

    def __init__(self, value: Any, pointer: str = "#", base: str = ROOT_URI) -> None:
        self.value = value
        self.pointer = pointer
        self.base = base
        self._children: dict[str | int, Node] = {}

    def __getitem__(self, key: str | int) -> "Node":
        if key not in self._children:
            step = str(key).replace("~", "~0").replace("/", "~1")
            self._children[key] = Node(self.value[key], f"{self.pointer}/{step}", self.base)
        return self._children[key]

    def children(self) -> list["Node"]:
        keys = self.value if isinstance(self.value, dict) else range(len(self.value))
        return [self[key] for key in keys]


class Document:
    def __init__(self, schema: Any) -> None:
        self.root = Node(schema)
        dialect = str(schema.get("$schema")) if isinstance(schema, dict) else ""
        self.ref_hides_siblings = bool(re.search(r"draft-0[3-7]", dialect))
        self._id_key = "id" if re.search(r"draft-0[34]", dialect) else "$id"

    def resolve(self, node: Node) -> Node | None:
        """Return what the node's `$ref` names, if that is in this document."""
        targets = self._targets  # first, as it gives each node its base
        with contextlib.suppress(LookupError, ValueError, TypeError):
            uri, fragment = _join(node.base, node.value["$ref"])
            if not fragment.startswith("/"):
                return targets[uri, fragment]
            target = targets[uri, ""]
            for step in unquote(fragment).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target.value, list) else key]
            return target
        return None

    @functools.cached_property
    def _targets(self) -> dict[tuple[str, str], Node]:
        """Each resource and anchor, by its URI and fragment."""
        targets = {(ROOT_URI, ""): self.root}
        pending = [(self.root, ROOT_URI)]
        while pending:
            node, base = pending.pop()
            node.base = base
            if isinstance(node.value, dict):
                self._register(node, targets)
            pending += [(child, node.base) for child in _subschemas(node)]
        return targets

    def _register(self, node: Node, targets: dict[tuple[str, str], Node]) -> None:
        hidden = self.ref_hides_siblings and "$ref" in node.value
        if isinstance(name := node.value.get(self._id_key), str) and not hidden:
            with contextlib.suppress(ValueError):
                node.base, fragment = _join(node.base, name)
                targets.setdefault((node.base, fragment), node)
        for key in ("$anchor", "$dynamicAnchor"):
            if isinstance(name := node.value.get(key), str):
                targets.setdefault((node.base, name), node)


def _subschemas(node: Node) -> list[Node]:
    if not isinstance(node.value, dict):
        return node.children() if isinstance(node.value, list) else []
    found: list[Node] = []
    for key, value in node.value.items():
        if key not in DATA and isinstance(value, dict | list):
            found += node[key].children() if key in BY_NAME else [node[key]]
    return found


def _join(base: str, reference: str) -> tuple[str, str]:
    address, _, fragment = reference.partition("#")
    return urljoin(base, address), fragment
