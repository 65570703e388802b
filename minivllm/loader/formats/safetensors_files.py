"""Find a safetensors checkpoint's files and read their headers, without importing torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from minivllm.errors import ModelError
from minivllm.loader.files import fetch_present, read_json
from minivllm.loader.sources import Source

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


class Stored(NamedTuple):
    file: str
    name: str
    shape: list[int]


def fetch_weights(source: Source, model: str) -> list[Path]:
    """The one file, or the shards that the index names."""
    if whole := source.fetch(WEIGHTS):
        return [whole]
    if (index := source.fetch(INDEX)) is None:
        raise ModelError(
            f"{model} has no {WEIGHTS} or {INDEX}. Pickled weights (.bin) are never loaded, "
            "since they can run code; convert them to safetensors"
        )
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise ModelError(f"{index} has no weight_map")
    names = sorted({str(name) for name in places.values()})
    for name in names:
        if Path(name).name != name or not name.endswith(".safetensors"):
            raise ModelError(f"{index} names {name!r}, which is not a safetensors file beside it")
    shards = fetch_present(source, names)
    if missing := [name for name in names if name not in shards]:
        raise ModelError(f"{model} lacks {missing[0]}, which its index names")
    return list(shards.values())


def list_tensors(files: Sequence[str]) -> list[Stored]:
    tensors = []
    for path in files:
        try:
            with safe_open(path, "np") as file:
                tensors += [Stored(path, k, file.get_slice(k).get_shape()) for k in file.keys()]  # noqa: SIM118
        except (SafetensorError, OSError) as error:
            raise ModelError(f"{path} is not a readable safetensors file: {error}") from None
    return tensors
