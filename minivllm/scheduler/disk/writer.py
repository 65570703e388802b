"""Have a worker write the cached blocks that the disk lacks, a batch at a time.

Others share the folder and evict from it, so the scheduler keeps no record of what it holds. Each
round begins with a store of no blocks, whose answer says what is missing.
"""

import itertools

from minivllm.scheduler.disk.chains import Chains, Pins
from minivllm.scheduler.disk.stats import DiskStats
from minivllm.scheduler.sequence import Sequence
from minivllm.wire import messages as m
from minivllm.wire.loop import Send

BATCH_BYTES = 128 << 20  # pinned at once, or one block if that is more
MAX_OFFERS = 1024  # sequences that wait for a slow disk; the oldest are then passed over


class DiskWriter:
    def __init__(self, chains: Chains, stats: DiskStats, send: Send) -> None:
        self._chains = chains
        self._stats = stats
        self._send = send
        self._offers: dict[Sequence, int] = {}  # each with its count of full blocks
        self._chain: list[m.BlockName] = []  # of this round's sequences, from their roots on
        self._missing: list[m.BlockName] = []
        self._pins: Pins | None = None  # of the store in flight
        self._to_remove: list[m.BlockName] = []  # with the next store: this one may write them
        self._removing: list[m.BlockName] = []  # by the store in flight
        self._store([])  # so that the worker measures the folder, and fits it to the limit

    @property
    def busy(self) -> bool:
        return self._pins is not None or bool(self._offers or self._missing or self._to_remove)

    def offer(self, sequence: Sequence) -> None:
        if sequence.num_cached_blocks:
            self._offers[sequence] = sequence.num_cached_blocks
        if len(self._offers) > MAX_OFFERS:
            del self._offers[next(iter(self._offers))]

    def forget(self, sequence: Sequence) -> None:
        """Remove the files of a sequence whose blocks a NaN may have spoiled."""
        groups = range(len(self._chains.cache.pools))
        self._to_remove += itertools.product(groups, sequence.block_hashes)

    def sound(self, names: list[m.BlockName]) -> list[m.BlockName]:
        """Return those of these files that are not about to be removed."""
        spoiled = {*self._to_remove, *self._removing}
        return [name for name in names if name not in spoiled]

    def flush(self, spare: int) -> None:
        """Send the next store. Each pool keeps `spare` blocks for the running sequences."""
        if self._pins is not None:
            return
        if batch := self._next_batch(spare):
            self._store(batch)
        elif self._offers or self._to_remove:
            self._chain = self._take_offers()
            self._store([])

    def on_stored(self, stored: m.DiskStored) -> None:
        assert self._pins is not None
        if self._pins:  # their prefixes count as used too, or memory would evict those first
            whole = self._chains.pin(self._chain)
            self._chains.unpin(self._pins)
            self._chains.unpin(whole)
            self._chains.cache.trim()
        self._pins, self._removing = None, []
        self._missing = stored.missing
        self._stats.written_bytes += stored.size
        self._stats.used_bytes = stored.used_bytes

    def _take_offers(self) -> list[m.BlockName]:
        offers, self._offers = self._offers, {}
        depths = {}
        for sequence, length in offers.items():
            checkpoints = [length, *(each for each in sequence.checkpoints if each < length)]
            for index, group in self._chains.places(length, checkpoints):
                depths[group, sequence.block_hashes[index]] = index
        return sorted(depths, key=depths.__getitem__)

    def _next_batch(self, spare: int) -> list[m.BlockName]:
        pools = self._chains.cache.pools
        missing, self._missing = self._missing, []
        rooms = [pool.available - spare for pool in pools]
        batch: list[m.BlockName] = []
        size = 0
        for name in missing:
            if (block := self._chains.find(name)) is None:
                continue
            group = name[0]
            size += pools[group].block_bytes
            idle = block in pools[group].idle
            rooms[group] -= idle
            if (batch and size > BATCH_BYTES) or (idle and rooms[group] < 0):
                break
            batch.append(name)
        return batch

    def _store(self, names: list[m.BlockName]) -> None:
        self._pins = self._chains.pin(names)
        blocks = []
        for name, block in self._pins.items():
            hash_input = self._chains.cache.pools[name[0]].hash_input(block)
            assert hash_input
            blocks.append((name, m.make_block_key(hash_input, name[0]), block))
        self._removing, self._to_remove = self._to_remove, []
        self._send(m.DiskStore(self._chain, blocks, self._removing))
