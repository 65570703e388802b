"""Make the tower's inputs from a file. Recent ones are kept, as each turn sends them again."""

import hashlib
import threading
from importlib.metadata import version
from typing import NamedTuple

from minivllm.tokenizer.images.decoding import ImageFile
from minivllm.tokenizer.images.layouts import Layout
from minivllm.wire.messages import Pixels, VisionConfig

CACHE_BYTES = 64 << 20


class Tile(NamedTuple):
    digest: bytes
    pixels: Pixels


class TileMaker:
    """Several threads may use it at once."""

    def __init__(self, config: VisionConfig) -> None:
        self._resample = config.resample
        # Blocks on disk outlive these two, and both decide the bits of an image's embeddings.
        self._numerics = f"{config} {version('torch')}"
        self._recent: dict[bytes, list[Tile]] = {}  # the least recently used first
        self._lock = threading.Lock()

    def tiles(self, file: ImageFile, layout: Layout, salt: str) -> list[Tile]:
        key = _digest((salt, layout.steps), file.data)
        tiles = self._recent.get(key) or self._make(file, layout, salt)
        with self._lock:
            self._recent.pop(key, None)
            self._recent[key] = tiles
            size = sum(len(tile.pixels.rgb) for each in self._recent.values() for tile in each)
            while size > CACHE_BYTES:
                oldest = self._recent.pop(next(iter(self._recent)))
                size -= sum(len(tile.pixels.rgb) for tile in oldest)
        return tiles

    def _make(self, file: ImageFile, layout: Layout, salt: str) -> list[Tile]:
        image = file.decode()
        for size in layout.steps[:-1]:
            image = image.resize(size, self._resample)
        width, height = layout.tile
        columns, rows = layout.grid
        corners = [(x * width, y * height) for y in range(rows) for x in range(columns)]
        parts = [image.crop((x, y, x + width, y + height)) for x, y in corners]
        parts.append(image.resize(layout.tile, self._resample))
        about = (salt, self._numerics, layout.tile)
        pixels = [Pixels(width, height, part.tobytes()) for part in parts]
        return [Tile(_digest(about, each.rgb), each) for each in pixels]


def _digest(about: tuple[object, ...], data: bytes) -> bytes:
    digest = hashlib.sha256(ascii(about).encode() + b"\0")
    digest.update(data)
    return digest.digest()
