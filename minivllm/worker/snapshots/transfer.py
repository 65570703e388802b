"""Copy blocks between the pool and a snapshot, on a thread, while the scheduler pins them."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import BinaryIO

import torch

from minivllm.errors import RequestError
from minivllm.wire.messages import LoadBlocks, SaveBlocks
from minivllm.worker.snapshots import file_format
from minivllm.worker.snapshots.file_format import Header
from minivllm.worker.snapshots.store import SnapshotStore, open_on


@dataclass(frozen=True)
class Snapshots:
    store: SnapshotStore
    header: Header
    pool_block: Callable[[int], torch.Tensor]  # a view of one block's keys and values
    vocabulary: int

    def check(self, name: str) -> tuple[list[bytes], bool]:
        """Return a snapshot's hash inputs, and whether its blocks must be computed again."""
        with self._open(name) as (file, saved):
            hash_inputs = [hash_input for hash_input, _ in file_format.read_blocks(file, saved)]
        for hash_input in hash_inputs:
            file_format.check_tokens(hash_input, self.vocabulary)
        return hash_inputs, not self._same_bits(saved)

    def save(self, command: SaveBlocks) -> None:
        partial = f".{command.partial}.partial"
        with _reporting_failure(file := f"{command.name}.kv"):
            try:
                self._append(partial, command)
                if command.last:
                    size = self.store("size", partial) or 0
                    self.store("append", partial, file_format.encode_footer(self.header, size))
                    self.store("publish", partial, file)
            except BaseException:
                with contextlib.suppress(OSError):
                    self.store("remove", partial)
                raise

    def load(self, command: LoadBlocks) -> None:
        if not (targets := dict(command.blocks)):
            return
        with self._open(command.name) as (file, saved):
            blocks = file_format.read_blocks(file, saved)
            for hash_input, content in blocks if self._same_bits(saved) else ():
                if hash_input in targets:
                    block = self.pool_block(targets.pop(hash_input))
                    block.copy_(torch.frombuffer(content, dtype=block.dtype).view(block.shape))
        if targets:
            message = "the snapshot changed while it was read"
            raise RequestError(message, "snapshot_damaged", status=409)

    def _append(self, partial: str, command: SaveBlocks) -> None:
        if command.first:
            self.store("begin", partial)
            self.store("append", partial, file_format.encode_header(self.header))
        for hash_input, block in command.blocks:
            content = self.pool_block(block).contiguous().cpu().flatten().view(torch.uint8)
            record = file_format.encode_block(hash_input, content.numpy().data)
            self.store("append", partial, record)

    def _same_bits(self, saved: Header) -> bool:
        return replace(saved, model=self.header.model) == self.header

    @contextlib.contextmanager
    def _open(self, name: str) -> Iterator[tuple[BinaryIO, Header]]:
        with _reporting_failure(file_name := f"{name}.kv"):
            if self.store("size", file_name) is None:
                message = f"there is no snapshot {name!r} in state_dir/snapshots"
                raise RequestError(message, "snapshot_not_found", "name", 404)
            with open_on(self.store, file_name) as file:
                saved = file_format.read_header(file)
                if cause := _mismatch(saved, self.header):
                    raise RequestError(f"the snapshot {cause}", "snapshot_mismatch", "name", 409)
                yield file, saved


@contextlib.contextmanager
def _reporting_failure(file: str) -> Iterator[None]:
    try:
        yield
    except (OSError, MemoryError, torch.OutOfMemoryError) as error:
        cause = getattr(error, "strerror", None) or "out of memory"
        message = f"cannot use {getattr(error, 'filename', None) or file}: {cause}"
        raise RequestError(message, "snapshot_failed", status=500) from None


def _mismatch(saved: Header, ours: Header) -> str | None:
    if saved.fingerprint != ours.fingerprint:
        return f"is of another model: {saved.model}, whose weights or config are not {ours.model}'s"
    if saved.block_size != ours.block_size:
        return f"has blocks of {saved.block_size} tokens, and the server has {ours.block_size}"
    return None
