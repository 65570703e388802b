"""The served models, as a request may name one and a client may ask about them."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from fnmatch import fnmatchcase

from minivllm.errors import RequestError
from minivllm.wire.messages import Switch

DEFAULT_TAG = ":latest"  # Ollama's clients add it to a name
MAX_NAMES_SHOWN = 20


@dataclass(frozen=True)
class Served:
    names: list[str]  # replies use the first
    globs: tuple[str, ...] = ()  # more names, in lower case
    loaded: Switch | None = None  # None until its first load
    since: int = field(default_factory=lambda: int(time.time()))
    alias: str = ""  # its name in the setting `models`, or its base's; the main model has none
    running: bool = True  # whether it has workers, once it is `loaded`
    base: str = ""  # the name of the model that it is an adapter of

    @property
    def name(self) -> str:
        return self.names[0]

    def is_among(self, names: Iterable[str]) -> bool:
        """`names` are in lower case."""
        return not {*map(str.lower, self.names)}.isdisjoint(names)

    def with_adapters(self, names: Iterable[str]) -> list["Served"]:
        return [self, *(replace(self, names=[name], globs=(), base=self.name) for name in names)]


@dataclass(frozen=True)
class Catalog:
    """The models that one caller may use. The first is for a request that names none."""

    models: list[Served]

    def find(self, name: str | None, more_globs: tuple[str, ...] = ()) -> Served:
        """`more_globs` are names for the first model."""
        if not name and self.models:
            return self.models[0]
        spellings = [(name := name or "").lower(), name.lower().removesuffix(DEFAULT_TAG)]
        for given in spellings:
            named = [each for each in self.models if each.is_among([given])]
            if named:
                return min(named, key=lambda each: each.name.lower() != given)
        for each in self.models:
            globs = each.globs + more_globs
            if any(fnmatchcase(given, glob) for given in spellings for glob in globs):
                return each
        offered = " or ".join(repr(each.name) for each in self.models[:MAX_NAMES_SHOWN])
        advice = f"use {offered}" if offered else "this key has none of the served models"
        message = f"the model {name[:200]!r} is not served here; {advice}"
        raise RequestError(message, "model_not_found", "model", 404)


def timestamp(seconds: float) -> str:
    """Write a time as RFC 3339 does."""
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")
