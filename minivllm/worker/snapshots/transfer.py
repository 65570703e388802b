"""Copy blocks between the pool and a snapshot, on a thread, while the scheduler pins them."""

import contextlib
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch

from minivllm.errors import RequestError
from minivllm.kernels.interface import KVPool
from minivllm.wire.messages import LoadBlocks, SaveBlocks, make_block_key, split_block_key
from minivllm.worker.snapshots import file_format
from minivllm.worker.snapshots.file_format import Header
from minivllm.worker.snapshots.store import SnapshotStore, open_on


@dataclass(frozen=True)
class Snapshots:
    store: SnapshotStore
    header: Header
    pools_of: Callable[[int], list[KVPool]]  # a cache group; a block has a part in each
    vocabulary: int

    def check(self, name: str) -> tuple[list[bytes], bool]:
        """Return the keys of a snapshot's blocks, and whether those must be computed again."""
        with self._open(name) as (file, saved):
            keys = [key for key, _ in file_format.read_blocks(file, saved)]
        for key in keys:
            file_format.check_tokens(split_block_key(key)[0], self.vocabulary)
        if saved.version < self.header.version:  # each of its blocks held every layer
            groups = range(1 + len(self.header.sliding))
            keys = [make_block_key(key, group) for key in keys for group in groups]
        return keys, not self._same_bits(saved)

    def save(self, command: SaveBlocks) -> None:
        partial = f".{command.partial}.partial"
        with _reporting_failure(file := f"{command.name}.kv"):
            try:
                self._append(partial, command)
                if command.last:
                    footer = file_format.encode_footer(command.earlier + len(command.blocks))
                    self.store("append", partial, footer)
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
            for key, content in blocks if self._same_bits(saved) else ():
                if key in targets:
                    fill(self._parts(key, targets.pop(key)), content)
        if targets:
            message = "the snapshot changed while it was read"
            raise RequestError(message, "snapshot_damaged", status=409)

    def _append(self, partial: str, command: SaveBlocks) -> None:
        if command.first:
            self.store("begin", partial)
            self.store("append", partial, file_format.encode_header(self.header))
        for key, block in command.blocks:
            contents = contents_of(self._parts(key, block))
            self.store("append", partial, file_format.encode_block(key, *contents))

    def _parts(self, key: bytes, block: int) -> list[torch.Tensor]:
        return [pool.block(block) for pool in self.pools_of(split_block_key(key)[1])]

    def _same_bits(self, saved: Header) -> bool:
        return replace(saved, model=self.header.model) == self.header

    @contextlib.contextmanager
    def _open(self, name: str) -> Iterator[tuple[io.BufferedIOBase, Header]]:
        with _reporting_failure(file_name := f"{name}.kv"):
            if self.store("size", file_name) is None:
                message = f"there is no snapshot {name!r} in state_dir/snapshots"
                raise RequestError(message, "snapshot_not_found", "name", 404)
            with open_on(self.store, file_name) as file:
                saved = file_format.read_header(file)
                if cause := _mismatch(saved, self.header):
                    raise RequestError(f"the snapshot {cause}", "snapshot_mismatch", "name", 409)
                yield file, saved


def contents_of(parts: list[torch.Tensor]) -> list[memoryview]:
    return [part.contiguous().cpu().flatten().view(torch.uint8).numpy().data for part in parts]


def fill(parts: list[torch.Tensor], content: bytearray) -> None:
    offset = 0
    for part in parts:
        values = torch.frombuffer(content, dtype=part.dtype, count=part.numel(), offset=offset)
        if part.is_cpu and part.is_contiguous():  # torch would start threads that fight the step's
            part.view(-1).view(torch.uint8).numpy()[:] = values.view(torch.uint8).numpy()
        else:
            part.copy_(values.view(part.shape))
        offset += part.nbytes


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
