"""Name a prompt's blocks in all cache groups, and pin those that memory has."""

from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass

from minivllm.scheduler.cache.block_pool import PrefixCache
from minivllm.wire.messages import BlockName

Place = tuple[int, int]  # a block's index in its sequence, and its cache group
Pins = dict[BlockName, int]  # block ids, from the root on


@dataclass(frozen=True)
class Chains:
    cache: PrefixCache
    reaches: list[int]  # of cache groups 1 and up

    def places(self, length: int, checkpoints: Collection[int]) -> list[Place]:
        """Return the first blocks of group 0 and those of some checkpoints, from the root on."""
        sliding = {place for boundary in checkpoints for place in self._checkpoint(boundary)}
        return sorted([*((index, 0) for index in range(length)), *sliding])

    def hit(self, hashes: list[bytes], on_disk: Container[BlockName] = ()) -> int:
        """Return the last boundary from which every group can go on, with memory and the disk."""

        def has(index: int, group: int) -> bool:
            block_hash = hashes[index]
            return block_hash in self.cache.pools[group].by_hash or (group, block_hash) in on_disk

        boundary = next((index for index in range(len(hashes)) if not has(index, 0)), len(hashes))
        while not all(has(*place) for place in self._checkpoint(boundary)):
            boundary -= 1
        return boundary

    def find(self, name: BlockName) -> int | None:
        group, block_hash = name
        return self.cache.pools[group].by_hash.get(block_hash)

    def pin(self, names: Iterable[BlockName]) -> Pins:
        pins = {name: block for name in names if (block := self.find(name)) is not None}
        for (group, _), block in pins.items():
            self.cache.pools[group].add_ref([block])
        return pins

    def unpin(self, pins: Pins) -> None:
        """Leaves go first, so that a prefix outlives them. The caller trims the cache."""
        for (group, _), block in reversed(pins.items()):
            self.cache.pools[group].drop_ref(block)

    def _checkpoint(self, boundary: int) -> Iterable[Place]:
        for group, reach in enumerate(self.reaches, 1):
            for index in reversed(range(max(0, boundary - reach), boundary)):
                yield index, group
