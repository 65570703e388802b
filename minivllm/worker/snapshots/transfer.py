"""Move blocks between the pool and a snapshot, on a thread. The scheduler holds them still."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from minivllm.errors import RequestError
from minivllm.wire.messages import CheckSnapshot, LoadBlocks, SaveBlocks
from minivllm.worker.snapshots import file_format
from minivllm.worker.snapshots.file_format import Header
from minivllm.worker.snapshots.store import SnapshotStore, open_on


class Snapshots:
    def __init__(
        self, store: SnapshotStore, header: Header, block: Callable[[int], Tensor]
    ) -> None:
        self._store, self._header, self._block = store, header, block

    def do(self, order: SaveBlocks | CheckSnapshot | LoadBlocks) -> list[bytes]:
        """A check returns the recipes of the snapshot's blocks."""
        file = f"{order.name}.kv"
        try:
            if isinstance(order, CheckSnapshot):
                return [hash_input for hash_input, _ in self._read(file)]
            if isinstance(order, SaveBlocks):
                self._save(file, order)
            else:
                self._load(file, dict(order.blocks))
        except (OSError, MemoryError, torch.OutOfMemoryError) as error:
            cause = getattr(error, "strerror", None) or "out of memory"
            raise RequestError(
                f"cannot use {getattr(error, 'filename', None) or file}: {cause}",
                "snapshot_failed",
                status=500,
            ) from None
        return []

    def _save(self, file: str, order: SaveBlocks) -> None:
        partial, store = f".{order.partial}.partial", self._store
        try:
            if order.first:
                store("begin", partial)
                store("append", partial, file_format.opening(self._header))
            for hash_input, block in order.blocks:
                store("append", partial, file_format.record(hash_input, self._bytes(block)))
            if order.last:
                size = store("size", partial) or 0
                store("append", partial, file_format.closing(self._header, size))
                store("publish", partial, file)
        except BaseException:
            with contextlib.suppress(OSError):
                store("remove", partial)
            raise

    def _bytes(self, block: int) -> memoryview:
        return self._block(block).contiguous().cpu().flatten().view(torch.uint8).numpy().data

    def _load(self, file: str, places: dict[bytes, int]) -> None:
        for hash_input, content in self._read(file) if places else ():
            if hash_input in places:
                block = self._block(places.pop(hash_input))
                block.copy_(torch.frombuffer(content, dtype=block.dtype).view(block.shape))
        if places:
            raise RequestError(
                "the snapshot changed while it was read", "snapshot_damaged", status=409
            )

    def _read(self, name: str) -> Iterator[tuple[bytes, bytearray]]:
        if self._store("size", name) is None:
            message = f"there is no snapshot {name.removesuffix('.kv')!r} in state_dir/snapshots"
            raise RequestError(message, "snapshot_not_found", "name", 404)
        with open_on(self._store, name) as file:
            if cause := _difference(file_format.read_header(file), self._header):
                raise RequestError(f"the snapshot {cause}", "snapshot_mismatch", "name", 409)
            yield from file_format.read_blocks(file, self._header)


def _difference(saved: Header, ours: Header) -> str | None:
    if saved.fingerprint != ours.fingerprint:
        return f"is of another model: {saved.model}, whose weights or config are not {ours.model}'s"
    if saved.precision != ours.precision:
        return f"has the precision {saved.precision}, and the server has {ours.precision}"
    theirs, own = ((h.numerics, h.block_size, h.block_bytes) for h in (saved, ours))
    if theirs != own:
        return f"was computed in another way ({saved.numerics}) than here ({ours.numerics})"
    return None
