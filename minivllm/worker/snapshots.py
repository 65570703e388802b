"""Move blocks between the pool and a snapshot, on a thread. The scheduler holds them still."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from minivllm.errors import RequestError
from minivllm.wire.messages import CheckSnapshot, LoadBlocks, SaveBlocks
from minivllm.worker import snapshot_file
from minivllm.worker.snapshot_file import Header


class Snapshots:
    def __init__(self, folder: Path, header: Header, block: Callable[[int], Tensor]) -> None:
        self._folder, self._header, self._block = folder, header, block

    def do(self, order: SaveBlocks | CheckSnapshot | LoadBlocks) -> list[bytes]:
        """A check returns the recipes of the snapshot's blocks."""
        path = self._folder / f"{order.name}.kv"
        try:
            if isinstance(order, CheckSnapshot):
                return [recipe for recipe, _ in self._read(path)]
            if isinstance(order, SaveBlocks):
                self._save(path, order)
            else:
                self._load(path, dict(order.blocks))
        except (OSError, MemoryError, torch.OutOfMemoryError) as error:
            cause = getattr(error, "strerror", None) or "out of memory"
            raise RequestError(
                f"cannot use {path}: {cause}", "snapshot_failed", status=500
            ) from None
        return []

    def _save(self, path: Path, order: SaveBlocks) -> None:
        partial = path.with_name(f".{order.partial}.partial")
        try:
            if order.first:
                snapshot_file.begin(partial, self._header)
            snapshot_file.append(partial, ((r, self._bytes(at)) for r, at in order.blocks))
            if order.last:
                snapshot_file.finish(partial, self._header, path)
        except BaseException:
            with contextlib.suppress(OSError):
                partial.unlink()
            raise

    def _bytes(self, block: int) -> memoryview:
        return self._block(block).contiguous().cpu().flatten().view(torch.uint8).numpy().data

    def _load(self, path: Path, places: dict[bytes, int]) -> None:
        for recipe, content in self._read(path) if places else ():
            if recipe in places:
                block = self._block(places.pop(recipe))
                block.copy_(torch.frombuffer(content, dtype=block.dtype).view(block.shape))
        if places:
            raise RequestError(
                "the snapshot changed while it was read", "snapshot_damaged", status=409
            )

    def _read(self, path: Path) -> Iterator[tuple[bytes, bytearray]]:
        if not path.is_file():
            message = f"there is no snapshot {path.stem!r} in {self._folder}"
            raise RequestError(message, "snapshot_not_found", "name", 404)
        with path.open("rb") as file:
            if cause := _difference(snapshot_file.read_header(file), self._header):
                raise RequestError(f"the snapshot {cause}", "snapshot_mismatch", "name", 409)
            yield from snapshot_file.read_blocks(file, self._header)


def _difference(saved: Header, ours: Header) -> str | None:
    if saved.fingerprint != ours.fingerprint:
        return f"is of another model: {saved.model}, whose weights or config are not {ours.model}'s"
    if saved.precision != ours.precision:
        return f"has the precision {saved.precision}, and the server has {ours.precision}"
    theirs, own = ((h.numerics, h.block_size, h.block_bytes) for h in (saved, ours))
    if theirs != own:
        return f"was computed in another way ({saved.numerics}) than here ({ours.numerics})"
    return None
