"""The served model, as a request may name it and a client may ask about it."""

import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from fnmatch import fnmatchcase

from minivllm.errors import RequestError
from minivllm.wire.messages import Switch

DEFAULT_TAG = ":latest"  # Ollama's clients add it to a name


@dataclass(frozen=True)
class Served:
    names: list[str]  # replies use the first
    aliases: tuple[str, ...] = ()  # globs, in lower case
    loaded: Switch | None = None
    since: int = field(default_factory=lambda: int(time.time()))

    @property
    def name(self) -> str:
        return self.names[0]

    def check(self, name: str, more_aliases: tuple[str, ...] = ()) -> None:
        known = {each.lower() for each in self.names}
        for given in (name.lower(), name.lower().removesuffix(DEFAULT_TAG)):
            if given in known or any(fnmatchcase(given, a) for a in self.aliases + more_aliases):
                return
        message = f"the model {name[:200]!r} is not served here; use {self.name!r}"
        raise RequestError(message, "model_not_found", "model", 404)


def timestamp(seconds: float) -> str:
    """Write a time as RFC 3339 does."""
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")
