"""A model's small files."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from minivllm.errors import ModelError
from minivllm.loader.sources import Source

Files = dict[str, Path]  # by name in the model's folder


def fetch_present(source: Source, names: Sequence[str]) -> Files:
    return {name: path for name in names if (path := source.fetch(name))}


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return content
