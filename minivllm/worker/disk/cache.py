"""Copy blocks between the pool and their files, on side threads, while the scheduler pins them.

A file is a snapshot of one block. Its name is a digest of the block's hash, its group, and the
header, which has all else that decides its bits.
"""

import contextlib
import hashlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from minivllm.errors import RequestError
from minivllm.kernels.interface import KVPool
from minivllm.utils.logs import log
from minivllm.wire import messages as m
from minivllm.worker.disk.folder import SUFFIX, BlockFolder
from minivllm.worker.snapshots import file_format
from minivllm.worker.snapshots.file_format import Header
from minivllm.worker.snapshots.transfer import contents_of, fill

AGE_STEP = 100  # nanoseconds by which each file of a chain counts as older than the one before
FAILURES = (OSError, MemoryError, torch.OutOfMemoryError)


class DiskCache:
    def __init__(
        self,
        worker: str,
        folder: BlockFolder,
        header: Header,
        pools_of: Callable[[int], list[KVPool]],
    ) -> None:
        self._worker = worker
        self._folder = folder
        self._header = replace(header, model="")  # a model is the same under any name
        self._start = file_format.encode_header(self._header)
        self._digest = hashlib.blake2b(self._start, digest_size=20)
        self._pools_of = pools_of
        self._warned = False

    def find(self, message: m.DiskFind) -> m.DiskFound:
        found = []
        for name in message.names:
            if self._folder.has(self._file_name(name)):
                found.append(name)
            elif not name[0]:
                break
        return m.DiskFound(self._worker, message.ticket, found)

    def load(self, message: m.DiskLoad) -> m.DiskLoaded:
        """Go on past a damaged file, so that all of them are removed, and written again."""
        began = time.perf_counter()
        answer = m.DiskLoaded(self._worker, [], 0, 0)
        for name, key, block in message.blocks:
            try:
                content = self._read(name, key)
                fill(self._parts(name, block), content)
                answer.size += len(content)
            except (RequestError, *FAILURES):
                answer.failed.append(name)
                with contextlib.suppress(OSError):
                    self._folder.remove(self._file_name(name))
        answer.seconds = time.perf_counter() - began
        return answer

    def store(self, message: m.DiskStore) -> m.DiskStored:
        answer = m.DiskStored(self._worker, [], 0, 0)
        with self._warning_once():
            self._store(message, answer)
        answer.used_bytes = self._folder.used or 0
        return answer

    def _store(self, message: m.DiskStore, answer: m.DiskStored) -> None:
        for name in message.spoiled:
            self._folder.remove(self._file_name(name))
        now = time.time_ns()
        files = {name: self._file_name(name) for name in message.chain}
        times = {name: now - AGE_STEP * depth for depth, name in enumerate(files)}
        missing = [name for name in files if not self._folder.touch(files[name], times[name])]
        if message.blocks or self._folder.used is None:
            lacking = set(missing)
            blocks = [each for each in message.blocks if each[0] in lacking]
            sizes = [self._file_size(name, key) for name, key, _ in blocks]
            with self._folder.reserve(sizes, keep=set(files.values())) as fitting:
                for (name, key, block), size in zip(blocks[:fitting], sizes, strict=False):
                    self._folder.write(files[name], self._pieces(name, key, block), times[name])
                    answer.size += size
            if fitting < len(blocks):
                return
        last = times[message.blocks[-1][0]] if message.blocks else now + 1
        answer.missing = [name for name in missing if times[name] < last]

    def _read(self, name: m.BlockName, key: bytes) -> bytearray:
        with self._folder.open(self._file_name(name)) as file:
            if file.read(len(self._start)) == self._start:
                blocks = dict(file_format.read_blocks(file, self._header))
                if key in blocks:
                    return blocks[key]
        raise OSError("the file holds another block")

    def _pieces(self, name: m.BlockName, key: bytes, block: int) -> list[file_format.Bytes]:
        pieces = file_format.block_pieces(key, contents_of(self._parts(name, block)))
        return [self._start, *pieces, file_format.encode_footer(1)]

    def _file_size(self, name: m.BlockName, key: bytes) -> int:
        framing = self._start + file_format.encode_block(key) + file_format.encode_footer(1)
        return len(framing) + [self._header.block_bytes, *self._header.sliding][name[0]]

    def _file_name(self, name: m.BlockName) -> str:
        digest = self._digest.copy()
        digest.update(b"%c%b" % name)
        return digest.hexdigest() + SUFFIX

    def _parts(self, name: m.BlockName, block: int) -> list[torch.Tensor]:
        return [pool.block(block) for pool in self._pools_of(name[0])]

    @contextlib.contextmanager
    def _warning_once(self) -> Iterator[None]:
        try:
            yield
        except FAILURES as error:
            if not self._warned:
                cause = getattr(error, "strerror", None) or str(error) or "out of memory"
                log.warning("cannot write the disk cache", path=str(self._folder.path), cause=cause)
            self._warned = True
