"""Copy blocks between the pool and a snapshot, on a thread, while the scheduler pins them."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from minivllm.errors import RequestError
from minivllm.wire.messages import CheckSnapshot, LoadBlocks, SaveBlocks
from minivllm.worker.snapshots import file_format
from minivllm.worker.snapshots.store import SnapshotStore, open_on


@dataclass(frozen=True)
class Snapshots:
    store: SnapshotStore
    header: file_format.Header
    pool_block: Callable[[int], torch.Tensor]  # a view of one block's keys and values

    def run(self, command: SaveBlocks | CheckSnapshot | LoadBlocks) -> list[bytes]:
        """Carry out a command. A check returns the hash inputs of the snapshot's blocks."""
        file = f"{command.name}.kv"
        try:
            if isinstance(command, CheckSnapshot):
                return [hash_input for hash_input, _ in self._read(file)]
            if isinstance(command, SaveBlocks):
                self._save(file, command)
            else:
                self._load(file, dict(command.blocks))
        except (OSError, MemoryError, torch.OutOfMemoryError) as error:
            cause = getattr(error, "strerror", None) or "out of memory"
            message = f"cannot use {getattr(error, 'filename', None) or file}: {cause}"
            raise RequestError(message, "snapshot_failed", status=500) from None
        return []

    def _save(self, file: str, command: SaveBlocks) -> None:
        partial = f".{command.partial}.partial"
        try:
            if command.first:
                self.store("begin", partial)
                self.store("append", partial, file_format.encode_header(self.header))
            for hash_input, block in command.blocks:
                content = self.pool_block(block).contiguous().cpu().flatten().view(torch.uint8)
                record = file_format.encode_block(hash_input, content.numpy().data)
                self.store("append", partial, record)
            if command.last:
                size = self.store("size", partial) or 0
                self.store("append", partial, file_format.encode_footer(self.header, size))
                self.store("publish", partial, file)
        except BaseException:
            with contextlib.suppress(OSError):
                self.store("remove", partial)
            raise

    def _load(self, file: str, targets: dict[bytes, int]) -> None:
        for hash_input, content in self._read(file) if targets else ():
            if hash_input in targets:
                block = self.pool_block(targets.pop(hash_input))
                block.copy_(torch.frombuffer(content, dtype=block.dtype).view(block.shape))
        if targets:
            message = "the snapshot changed while it was read"
            raise RequestError(message, "snapshot_damaged", status=409)

    def _read(self, name: str) -> Iterator[tuple[bytes, bytearray]]:
        if self.store("size", name) is None:
            message = f"there is no snapshot {name.removesuffix('.kv')!r} in state_dir/snapshots"
            raise RequestError(message, "snapshot_not_found", "name", 404)
        with open_on(self.store, name) as file:
            if cause := _mismatch(file_format.read_header(file), self.header):
                raise RequestError(f"the snapshot {cause}", "snapshot_mismatch", "name", 409)
            yield from file_format.read_blocks(file, self.header)


def _mismatch(saved: file_format.Header, ours: file_format.Header) -> str | None:
    if saved.fingerprint != ours.fingerprint:
        return f"is of another model: {saved.model}, whose weights or config are not {ours.model}'s"
    if saved.precision != ours.precision:
        return f"has the precision {saved.precision}, and the server has {ours.precision}"
    theirs, own = ((h.numerics, h.block_size, h.block_bytes) for h in (saved, ours))
    if theirs != own:
        return f"was computed in another way ({saved.numerics}) than here ({ours.numerics})"
    return None
