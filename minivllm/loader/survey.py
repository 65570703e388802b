"""Size a model at its source, from the first bytes of each file that is not downloaded yet."""

import contextlib
import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from minivllm.errors import ModelError
from minivllm.loader.files import read_json
from minivllm.loader.formats.gguf.files import part_names, peek_tensors
from minivllm.loader.formats.gguf.naming import other_precisions
from minivllm.loader.formats.matrices import MatrixSize, gguf_matrices, safetensors_matrices
from minivllm.loader.formats.safetensors_files import INDEX, WEIGHTS
from minivllm.loader.formats.safetensors_header import Entry, parse_entries, read_entries
from minivllm.loader.sizes import Footprint
from minivllm.loader.sources import Source
from minivllm.wire.messages import Quantization

REQUESTS_AT_ONCE = 8


def survey_gguf(source: Source, name: str) -> Footprint:
    parts = part_names(name)
    found = [peek_tensors(source, parts[0])]  # alone, since it may refuse the model
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
        found += threads.map(functools.partial(peek_tensors, source), parts[1:])
    unread = [part for part, tensors in zip(parts, found, strict=True) if tensors is None]
    matrices = gguf_matrices(tensor for tensors in found for tensor in tensors or ())
    return Footprint(matrices + _by_length(source, unread, bits=0), exact=not unread)


def other_gguf_files(source: Source, name: str, limit: int) -> Iterator[tuple[str, Footprint]]:
    """Yield the same model's files that have at most `limit` bytes, the largest first."""
    sizes = {
        other: sum(source.size(part) or 0 for part in part_names(other))
        for other in other_precisions(source.names(), name)
    }
    for other in sorted(sizes, key=sizes.__getitem__, reverse=True):
        if 0 < sizes[other] <= limit:
            with contextlib.suppress(ModelError):  # we could not run that one
                yield source.address(other), survey_gguf(source, other)


def survey_safetensors(
    source: Source, config: dict[str, Any], decoder: dict[str, Any], scheme: Quantization | None
) -> Footprint:
    """`config` is config.json. `decoder` and `scheme` are the manifest's."""
    found = {WEIGHTS: _entries(source, WEIGHTS)}
    if not found[WEIGHTS] and (shards := _shards(source)):
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
            headers = threads.map(functools.partial(_entries, source), shards)
            found = dict(zip(shards, headers, strict=True))
    entries = {name: entry for header in found.values() for name, entry in header.items()}
    matrices = safetensors_matrices(entries, decoder, scheme)
    unread = [name for name, header in found.items() if not header]
    if "text_config" not in config:  # else an unknown part of each file is never loaded
        bits = 32 if "float32" in (config.get("dtype"), config.get("torch_dtype")) else 16
        matrices += _by_length(source, unread, 0 if scheme else bits)
    return Footprint(matrices, native="config" not in decoder, exact=not unread)


def _entries(source: Source, name: str) -> dict[str, Entry]:
    if path := source.cached(name):
        return read_entries(path)
    return parse_entries(functools.partial(source.peek, name))


def _shards(source: Source) -> list[str]:
    """Names that are not usable are left for the download to report."""
    index = None if WEIGHTS in source.names() else source.fetch(INDEX)
    places = read_json(index).get("weight_map") if index else None
    names = set(map(str, places.values())) if isinstance(places, dict) else set()
    return sorted(name for name in names if Path(name).name == name)


def _by_length(source: Source, names: list[str], bits: int) -> list[MatrixSize]:
    """Stand in for headers that did not come. With `bits` of 0, the weights' width is unknown."""
    sizes = [source.size(name) or 0 for name in names if not source.cached(name)]
    return [MatrixSize(size * 8 // (bits or 32), size, quantized=not bits) for size in sizes]
