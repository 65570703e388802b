"""One worker process from the moment that it is ready: its scheduler, its calls and its health."""

import itertools
import math
from collections.abc import Generator
from dataclasses import dataclass
from typing import TypeVar

from minivllm.control.disk_tier import DiskTier
from minivllm.errors import RequestError
from minivllm.scheduler.batch import Limits, ScheduledBatch
from minivllm.scheduler.cache.block_pool import BlockPool, PrefixCache
from minivllm.scheduler.cache.coordinator import make_cache_manager
from minivllm.scheduler.cache.hashing import block_hash_input, block_hashes
from minivllm.scheduler.cache.saved_blocks import SavedBlocks
from minivllm.scheduler.grammar_gate import GrammarGate
from minivllm.scheduler.image_gate import ImageGate
from minivllm.scheduler.queue import WaitingQueue
from minivllm.scheduler.scheduler import Scheduler
from minivllm.scheduler.sequence import Sequence
from minivllm.scheduler.speculation.policy import SpeculationPolicy
from minivllm.scheduler.tracker import RequestTracker
from minivllm.settings import Settings
from minivllm.utils.logs import log
from minivllm.wire import messages as m
from minivllm.wire.loop import Send

FROZEN_AFTER = 4.0  # seconds with no heartbeat, or with a step in flight and no progress
MIN_FREE_MB = 256
MAX_LEVEL = 3  # of memory pressure; each level halves the batch
CHANGE_INTERVAL = 1.0  # seconds between changes of level
RECOVER_AFTER = 3.0  # seconds without a shortage before the level begins to fall

Result = TypeVar("Result")
Waiting = Generator[None, None, Result]  # yields so that steps go on, and resumes at each flush


@dataclass
class PendingCall:
    sent_at: float
    result: m.CallResult | None = None

    def wait(self) -> Waiting[m.CallResult]:
        while self.result is None:
            yield
        return self.result


class MemoryPressure:
    """How far a worker's batches are shrunk for want of memory."""

    def __init__(self) -> None:
        self.level = 0
        self.shortage_at = self._updated_at = -math.inf

    def update(self, now: float) -> bool:
        """Return True if it is time to act on `level`, which may have changed."""
        if now - self._updated_at < CHANGE_INTERVAL:
            return False
        if self.shortage_at > self._updated_at:
            self.level = min(self.level + 1, MAX_LEVEL)
        elif self.level and now - self.shortage_at >= RECOVER_AFTER:
            self.level -= 1
        else:
            return False
        self._updated_at = now
        return True


@dataclass(eq=False)
class Replica:
    ready: m.WorkerReady
    settings: Settings
    tracker: RequestTracker
    send: Send
    ready_at: float

    def __post_init__(self) -> None:
        ready = self.ready
        self.capacity = ready.capacity
        self.pressure = MemoryPressure()
        self.heartbeat = m.Heartbeat(ready.worker, progress=-1, spare_bytes=ready.spare_bytes)
        self.steps = 0
        self._prefix_bytes = ready.prefix_bytes or ready.prefix_blocks * ready.block_bytes
        self.prefix_cache = PrefixCache(self._prefix_bytes)
        self.pool = BlockPool(ready.blocks, ready.block_size, ready.block_bytes, self.prefix_cache)
        self.scheduler = self._make_scheduler()
        self.scheduler.images = self.images = ImageGate(self.send, self.scheduler.cache)
        self.disk: DiskTier | None = None
        if self.settings.disk_cache_mb:
            self.disk = DiskTier(self.scheduler, ready.sliding, self.send)
        self._heartbeat_at = self._progress_at = self.ready_at
        self._calls: dict[int, PendingCall] = {}  # by ticket
        self._tickets = itertools.count()

    @property
    def min_free_mb(self) -> int:
        """The memory to keep free. By default less on a small machine, which a pool alone fills."""
        if (chosen := self.settings.min_free_memory_mb) is not None:
            return chosen
        return min(MIN_FREE_MB, (self.ready.spare_bytes or 0) // 10 >> 20)

    @property
    def saved_blocks(self) -> SavedBlocks:
        return SavedBlocks(self.prefix_cache, len(self.scheduler.running))

    @property
    def evictions(self) -> int:
        return sum(pool.evictions for pool in self.prefix_cache.pools if pool.block_bytes)

    def cache_computed(self) -> None:
        """Put an adopted worker's full blocks in the prefix cache, for streams to go on at once."""
        pool = self.pool
        found = {}
        for each in self.ready.computed:
            request = m.SequenceRequest("", 0, each.tokens, 0, m.Sampling(0, 0, 1, 0), [], [])
            request.cache_salt, request.adapter = each.cache_salt, each.adapter
            request.images = each.images
            sequence = Sequence(request, m.TokenizedRequest("", request, [], 1), 0, 0)
            for index in range(len(block_hashes(sequence, pool.block_size))):
                found[each.blocks[index]] = block_hash_input(sequence, index, pool.block_size)
        pool.restore(found)

    def configure(self, settings: Settings) -> None:
        self.settings = settings
        self.scheduler.limits = self._limits()
        self.scheduler.waiting.aging = settings.queue_aging_s
        if self.scheduler.speculation:
            self.scheduler.speculation.min_acceptance = settings.min_acceptance

    def on_output(self, output: m.ModelRunnerOutput, now: float) -> ScheduledBatch:
        self.steps += 1
        self._progress_at = now
        if output.short_of_memory:
            self.pressure.shortage_at = now
        batch = self.scheduler.update_from_output(output, now)
        if self.disk:
            self.disk.on_step(batch, output)
        return batch

    def call(self, command: m.Command, now: float) -> PendingCall:
        self._calls[ticket := next(self._tickets)] = call = PendingCall(now)
        self.send(m.WorkerCall(ticket, command))
        return call

    def on_call_result(self, result: m.CallResult, now: float) -> None:
        self._calls.pop(result.ticket).result = result
        self._progress_at = now
        if result.capacity:
            self.capacity = result.capacity
            self.configure(self.settings)

    def fail_calls(self, reason: str) -> None:
        failure = m.RequestFailed.from_error("", RequestError(reason, "worker_lost", status=503))
        for ticket, call in self._calls.items():
            call.result = m.CallResult(self.ready.worker, ticket, failure)

    def on_heartbeat(self, heartbeat: m.Heartbeat, now: float) -> None:
        """A long step is not a freeze, as long as the kernels' count of progress keeps rising."""
        if heartbeat.progress != self.heartbeat.progress or not self.scheduler.in_flight:
            self._progress_at = now
        self.heartbeat = heartbeat
        self._heartbeat_at = now
        if self.ready.pool_on_host and (heartbeat.spare_bytes or 0) < self.min_free_mb << 20:
            self.pressure.shortage_at = now

    def reset_timeouts(self, now: float) -> None:
        self._heartbeat_at = self._progress_at = now

    def freeze_reason(self, now: float) -> str | None:
        """Return why the worker must be treated as frozen, or None if it is healthy."""
        if now - self._heartbeat_at > FROZEN_AFTER:
            return f"sent no heartbeat for {FROZEN_AFTER:g} s"
        if self._calls:  # a call that captures graphs, say, counts no progress
            limit = self.settings.load_timeout_s
            waited = now - next(iter(self._calls.values())).sent_at
            return f"spent {limit:g} s on an admin change" if waited > limit else None
        limit = max(FROZEN_AFTER, self.ready.step_patience)
        return f"made no progress for {limit:g} s" if now - self._progress_at > limit else None

    def adapt_to_memory_pressure(self, now: float) -> None:
        before = self.pressure.level
        if not self.pressure.update(now):
            return
        self.configure(self.settings)
        level = self.pressure.level
        if self.ready.pool_on_host:  # a GPU's pool is one tensor, so this would free nothing
            self.prefix_cache.max_bytes = 0 if level else self._prefix_bytes
            self.prefix_cache.trim()
            for group, pool in enumerate(self.prefix_cache.pools) if level >= before else ():
                self.send(m.GiveBack(sorted(pool.free), group))
        if not before:
            log.warning("short of memory, so batches shrink", worker=self.ready.worker)
        elif not level:
            log.info("memory has recovered", worker=self.ready.worker)

    def _make_scheduler(self) -> Scheduler:
        cache = make_cache_manager(self.pool, self.ready.sliding)
        waiting = WaitingQueue(self.settings.queue_aging_s)
        scheduler = Scheduler(cache, self._limits(), waiting, self.tracker, GrammarGate(self.send))
        if self.ready.draft_cost:
            scheduler.speculation = SpeculationPolicy(
                self.ready.draft_cost, self.settings.min_acceptance, self.tracker.spec_stats
            )
        return scheduler

    def _limits(self) -> Limits:
        size = self.capacity.sequences
        if self.ready.pool_on_host:  # on a GPU, preempting would free nothing
            size = max(1, size >> self.pressure.level)
        tokens = max(1, self.capacity.tokens >> self.pressure.level)
        window = self.settings.batch_window_ms / 1000
        depth = self.ready.steps_in_flight
        return Limits(min(size, tokens), tokens, self.capacity.samples, depth, window)
