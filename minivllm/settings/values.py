"""The kinds of value that settings have, as a flag, a variable or a file writes them."""

import contextlib
import json
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer


def matching(pattern: str, description: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"It must be {description}")
        return value

    return AfterValidator(check)


def usual_name(name: str) -> str:
    return name.lower().replace("-", "_")


def split_names(value: Any) -> Any:
    """Normalize a list of names, which a flag or a variable separates with commas."""
    listed = value.split(",") if isinstance(value, str) else value
    if not (isinstance(listed, list | tuple) and all(isinstance(name, str) for name in listed)):
        return value
    return tuple(name.strip().lower().rstrip("/") for name in listed if name.strip())


def from_json(value: Any) -> Any:
    """Read a table, which a flag or a variable writes as a JSON object."""
    return json.loads(value) if isinstance(value, str) and value.lstrip()[:1] == "{" else value


def _one_or_more(value: Any) -> Any:
    """Take one key or several. A variable writes several as JSON, since a key may have a comma."""
    with contextlib.suppress(ValueError):
        if isinstance(value, str) and re.match(r'\s*\[\s*"', value):
            return json.loads(value)
    return [value] if isinstance(value, str) else value


ANY_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
UserPath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
Key = Annotated[str, matching(r"[!-~]+", "printable ASCII with no spaces")]
KeyList = Annotated[
    tuple[Key, ...],
    Field(min_length=1),
    BeforeValidator(_one_or_more),
    PlainSerializer(lambda keys: keys[0] if len(keys) == 1 else list(keys)),
]
Origin = Annotated[
    str, matching(r"\*|null|[a-z][a-z0-9+.-]*://[^/*\s]+", "like https://app.example")
]
HostName = Annotated[str, matching(r"\*|[\w.-]+", "a name with no scheme or port")]
RayAddress = Annotated[
    str, matching(r"local|auto|([\w.-]+|\[[0-9a-f:]+\]):\d{1,5}", "local, auto or host:port")
]
