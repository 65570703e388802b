"""Hold a waiting sequence back while its worker finds and loads what the disk has of its prefix."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from minivllm.scheduler.cache.hashing import block_hash_input, block_hashes
from minivllm.scheduler.disk.chains import Chains, Pins, Place
from minivllm.scheduler.disk.costs import Costs
from minivllm.scheduler.disk.stats import DiskStats
from minivllm.scheduler.sequence import Sequence
from minivllm.wire import messages as m
from minivllm.wire.loop import Send


@dataclass
class Lookup:
    hashes: list[bytes]  # of the blocks that a hit may cover
    on_disk: set[m.BlockName] | None = None  # and not tried yet; None until the worker has answered
    loaded: bool = False


@dataclass(frozen=True)
class Load:
    sequence: Sequence
    lookup: Lookup
    hit: int  # the boundary that memory alone gave
    pins: Pins  # all that the new hit needs
    blocks: list[m.DiskBlock]  # those of them that are being filled


class DiskGate:
    """One load runs at a time, so that sequences with the same prefix read it once."""

    def __init__(self, chains: Chains, costs: Costs, stats: DiskStats, send: Send) -> None:
        self.lookups: dict[Sequence, Lookup] = {}
        self._chains = chains
        self._costs = costs
        self._stats = stats
        self._send = send
        self._pools = chains.cache.pools
        self._block_size = self._pools[0].block_size
        self._tickets = itertools.count()
        self._unanswered: dict[int, Lookup] = {}  # by ticket
        self._load: Load | None = None

    def is_ready(self, sequence: Sequence, fits: Callable[[Sequence], bool]) -> bool:
        """Whether there is nothing to wait for. Nothing is loaded for a sequence until it fits."""
        lookup = self.lookups.get(sequence) or self._look_up(sequence)
        if lookup.on_disk is None or (self._load and self._load.lookup is lookup):
            return False
        if not lookup.on_disk:
            return True
        hit = self._chains.hit(lookup.hashes)
        boundary = self._chains.hit(lookup.hashes, lookup.on_disk)
        if boundary > hit and self._load:
            return False
        return not (boundary > hit and fits(sequence) and self._try_load(sequence, hit, boundary))

    def release(self, sequence: Sequence) -> None:
        """Forget a sequence that has been admitted, or that leaves."""
        lookup = self.lookups.pop(sequence, None)
        if lookup and lookup.loaded:
            self._chains.cache.trim()

    def on_found(self, ticket: int, names: list[m.BlockName]) -> None:
        self._unanswered.pop(ticket).on_disk = set(names)

    def on_loaded(self, loaded: m.DiskLoaded) -> None:
        """Pins that outlasted the load could keep a preempted sequence from ever fitting again.

        So the blocks go idle, even past the prefix cache's budget until their sequence has them.
        """
        assert self._load
        load, self._load = self._load, None
        failed = set(loaded.failed)
        for name, key, block in load.blocks:
            if name not in failed:
                self._pools[name[0]].cache_block(block, m.split_block_key(key)[0])
        self._chains.unpin(load.pins)
        gained = self._chains.hit(load.lookup.hashes) - load.hit
        self._stats.hit_tokens += max(0, gained) * self._block_size
        self._stats.read_bytes += loaded.size
        self._stats.failed_reads += len(failed)
        if loaded.size:
            self._costs.reading.record(loaded.size, loaded.seconds)
        if self.lookups.get(load.sequence) is not load.lookup:
            self._chains.cache.trim()

    def _look_up(self, sequence: Sequence) -> Lookup:
        size = self._block_size
        hashes = block_hashes(sequence, size)[: sequence.output_start // size]
        self.lookups[sequence] = lookup = Lookup(hashes)
        if (hit := self._chains.hit(hashes)) == len(hashes):
            lookup.on_disk = set()
            return lookup
        names = [
            (group, hashes[index])
            for index in range(max(0, hit - max(self._chains.reaches, default=0)), len(hashes))
            for group, pool in enumerate(self._pools)
            if hashes[index] not in pool.by_hash
        ]
        self._unanswered[ticket := next(self._tickets)] = lookup
        self._send(m.DiskFind(ticket, names))
        return lookup

    def _try_load(self, sequence: Sequence, hit: int, boundary: int) -> bool:
        """Start to load what a hit at `boundary` lacks, unless computing it would be quicker."""
        lookup = self.lookups[sequence]
        assert lookup.on_disk
        places = self._chains.places(boundary, [boundary])
        names = {(group, lookup.hashes[index]): (index, group) for index, group in places}
        lacking = {name: place for name, place in names.items() if self._chains.find(name) is None}
        size = sum(self._pools[group].block_bytes for group, _ in lacking)
        if not self._costs.choose_reading(size, (boundary - hit) * self._block_size):
            lookup.on_disk.clear()
            return False
        pins = self._chains.pin(names)
        blocks = [self._allocate(sequence, place) for place in lacking.values()]
        pins |= {name: block for name, _, block in blocks}
        lookup.on_disk -= lacking.keys()  # if one fails, an earlier checkpoint may be next
        lookup.loaded = True
        self._load = Load(sequence, lookup, hit, {name: pins[name] for name in names}, blocks)
        self._send(m.DiskLoad(blocks))
        return True

    def _allocate(self, sequence: Sequence, place: Place) -> m.DiskBlock:
        index, group = place
        key = m.make_block_key(block_hash_input(sequence, index, self._block_size), group)
        return (group, sequence.block_hashes[index]), key, self._pools[group].allocate()
