"""Share a worker's memory out among the pools of its cache groups."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from minivllm.errors import SettingsError
from minivllm.kernels.batch import BLOCK_SIZE
from minivllm.kernels.interface import MAX_RUNS
from minivllm.settings import EngineSettings
from minivllm.utils.logs import log
from minivllm.wire.messages import SlidingGroup

CHECKPOINT_SHARE = 8  # at most one part in this many of the memory is set aside for checkpoints


@dataclass(frozen=True)
class PoolSize:
    """The fields of these names in `WorkerReady`."""

    blocks: int
    prefix_blocks: int
    max_model_len: int
    sliding: list[SlidingGroup] = field(default_factory=list)
    prefix_bytes: int | None = None


@dataclass(frozen=True)
class SlidingDemand:
    """What the sliding groups need, and what they could use."""

    groups: Sequence[SlidingGroup]
    sequences: int
    rows: int  # of a step
    checkpoint_bytes: int

    def least_bytes(self, context: int) -> int:
        """For one sequence of `context` blocks."""
        return sum(_working_set(group, context) * group.block_bytes for group in self.groups)

    def most_bytes(self, limit: int) -> int:
        return sum(self._most(group, limit) * group.block_bytes for group in self.groups)

    def share_out(self, size: int, context: int, limit: int) -> list[SlidingGroup]:
        """Give each group its least, and the same part of what more it could use."""
        least = self.least_bytes(context)
        wanted = max(1, self.most_bytes(limit) - least)
        given = min(wanted, max(0, size - least))
        sized = []
        for group in self.groups:
            blocks = _working_set(group, context)
            blocks += (self._most(group, limit) - blocks) * given // wanted
            sized.append(replace(group, blocks=blocks))
        return sized

    def _most(self, group: SlidingGroup, limit: int) -> int:
        """For a full batch, its chunks and the checkpoints. No group needs more than group 0."""
        chunk = 2 if group.kind == "recurrent" else -(-self.rows // BLOCK_SIZE)
        cached = self.checkpoint_bytes // len(self.groups) // group.block_bytes
        running = self.sequences * _working_set(group, limit) + MAX_RUNS * chunk
        return min(running + cached, limit)


def _working_set(group: SlidingGroup, context: int) -> int:
    """What the scheduler wants free before it admits a sequence of `context` blocks."""
    return min(group.reach + 2, context)


def size_pool(
    settings: EngineSettings,
    sequences: int,
    length: int,
    block_bytes: int,
    free_bytes: int,
    default_prefix_mb: int | None,
    neighbours: int = 1,
    promised: bool = False,
    sliding: Sequence[SlidingGroup] = (),
    rows: int = 0,
) -> PoolSize:
    """Size the pools of one of `neighbours` workers. A `promised` length is not lowered."""
    megabytes = default_prefix_mb if settings.prefix_cache_mb is None else settings.prefix_cache_mb
    prefix_bytes = free_bytes if megabytes is None else megabytes << 20
    memory = int(settings.kv_cache_fraction * free_bytes / neighbours)
    demand = SlidingDemand(sliding, sequences, rows, min(prefix_bytes, memory // CHECKPOINT_SHARE))
    context = -(-length // BLOCK_SIZE)
    fixed = promised or settings.max_model_len is not None
    if settings.kv_cache_tokens is None:
        if promised:
            one_sequence = context * block_bytes + demand.least_bytes(context)
            memory = max(memory, min(one_sequence, free_bytes))
        blocks, context = _fit(memory, context, block_bytes, demand, fixed)
    else:
        blocks = -(-settings.kv_cache_tokens // BLOCK_SIZE)
        context = min(context, blocks)
        if (need := blocks * block_bytes + demand.least_bytes(context)) > free_bytes:
            raise SettingsError(
                f"kv_cache_tokens = {settings.kv_cache_tokens} needs {need >> 20} MB, "
                f"but {free_bytes >> 20} MB are available"
            )
    length = _settle_length(length, context * BLOCK_SIZE, fixed)
    prefix_blocks = min(blocks, prefix_bytes // max(1, block_bytes))
    if not sliding:
        return PoolSize(blocks, prefix_blocks, length)
    groups = demand.share_out(memory - blocks * block_bytes, context, blocks)
    total = blocks * max(1, block_bytes) + sum(each.blocks * each.block_bytes for each in groups)
    return PoolSize(blocks, prefix_blocks, length, groups, min(prefix_bytes, total))


def _fit(
    memory: int, context: int, block_bytes: int, demand: SlidingDemand, fixed: bool
) -> tuple[int, int]:
    """Return how many blocks group 0 gets, and how many a sequence can have.

    Sliding groups limit how many sequences run at once, and group 0 how long they are. So where
    memory is short each side gets half, unless a `fixed` context needs more.
    """
    most = demand.sequences * context
    sliding = min(demand.most_bytes(most), memory // 2)
    if fixed:
        sliding = min(sliding, memory - context * block_bytes)
    context = bisect.bisect_right(
        range(1, context + 1),
        memory,
        key=lambda each: each * block_bytes + demand.least_bytes(each),
    )
    left = memory - max(sliding, demand.least_bytes(context))
    blocks = min(most, left // block_bytes) if block_bytes else most
    return blocks, min(context, blocks)


def _settle_length(length: int, tokens: int, fixed: bool) -> int:
    if tokens >= length:
        return length
    if fixed or not tokens:
        raise SettingsError(
            f"the KV pool holds {tokens} tokens, fewer than max_model_len ({length}); "
            "lower that, or raise kv_cache_tokens or kv_cache_fraction"
        )
    log.warning("max_model_len lowered to fit the KV pool", was=length, now=tokens)
    return tokens
