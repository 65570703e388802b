"""One incarnation of a worker, as the scheduler sees it from the moment that it is ready."""

import itertools
from dataclasses import dataclass

from minivllm.control.pressure import Pressure
from minivllm.errors import RequestError
from minivllm.scheduler.cache.manager import KVCacheManager
from minivllm.scheduler.plan import Limits, Plan
from minivllm.scheduler.queue import Queue
from minivllm.scheduler.scheduler import Scheduler
from minivllm.scheduler.speculation.policy import Speculation
from minivllm.scheduler.tracker import RequestTracker
from minivllm.settings import Settings
from minivllm.utils.logs import log
from minivllm.wire import messages as m
from minivllm.wire.loop import Send

FROZEN_AFTER = 4.0  # seconds with no heartbeat, or with work in hand and no progress
MIN_FREE_MB = 256


@dataclass
class PendingCall:
    """A chore that the worker has been given."""

    since: float
    done: m.CallResult | None = None


class Replica:
    def __init__(
        self,
        ready: m.WorkerReady,
        settings: Settings,
        tracker: RequestTracker,
        send: Send,
        now: float,
    ) -> None:
        self.ready, self.send, self.since, self._settings = ready, send, now, settings
        self.capacity, self.pressure = ready.capacity, Pressure()
        self.beat = m.Heartbeat(ready.worker, -1, None, ready.spare_bytes)
        self.steps = 0
        cache = KVCacheManager(ready.blocks, ready.block_size, ready.prefix_blocks)
        self.scheduler = Scheduler(
            cache, self._limits(), Queue(settings.queue_aging_s), tracker, send
        )
        if terms := ready.draft_cost:
            self.scheduler.speculation = Speculation(
                terms, settings.min_acceptance, tracker.spec_stats
            )
        self._heard_at = self._moved_at = now
        self._calls: dict[int, PendingCall] = {}
        self._tickets = itertools.count()

    @property
    def min_free_mb(self) -> int:
        """The default is lower on a small machine, where a full pool alone would pass it."""
        if (chosen := self._settings.min_free_memory_mb) is not None:
            return chosen
        return min(MIN_FREE_MB, (self.ready.spare_bytes or 0) // 10 >> 20)

    def configure(self, settings: Settings) -> None:
        self._settings = settings
        self.scheduler.limits, self.scheduler.waiting.aging = self._limits(), settings.queue_aging_s
        if self.scheduler.speculation:
            self.scheduler.speculation.min_acceptance = settings.min_acceptance

    def apply(self, result: m.ModelRunnerOutput, now: float) -> Plan:
        self.steps += 1
        self._moved_at = now
        if result.short_of_memory:
            self.pressure.note_shortage(now)
        return self.scheduler.apply(result, now)

    def ask(self, order: m.Command, now: float) -> PendingCall:
        self._calls[ticket := next(self._tickets)] = call = PendingCall(now)
        self.send(m.WorkerCall(ticket, order))
        return call

    def done(self, done: m.CallResult, now: float) -> None:
        self._calls.pop(done.ticket).done = done
        self._moved_at = now
        if done.capacity:
            self.capacity = done.capacity
            self.configure(self._settings)

    def fail_calls(self, reason: str) -> None:
        error = RequestError(reason, "worker_lost", status=503)
        for ticket, call in self._calls.items():
            call.done = m.CallResult(self.ready.worker, ticket, m.RequestFailed.because("", error))

    def heartbeat(self, beat: m.Heartbeat, now: float) -> None:
        """A long step is not a freeze, as long as the kernels' count keeps rising."""
        if beat.progress != self.beat.progress or not self.scheduler.in_flight:
            self._moved_at = now
        self.beat, self._heard_at = beat, now
        if beat.spare_bytes is not None and beat.spare_bytes < self.min_free_mb << 20:
            self.pressure.note_shortage(now)

    def excuse(self, now: float) -> None:
        """We were not running ourselves, so its silence shows nothing."""
        self._heard_at = self._moved_at = now

    def symptom(self, now: float) -> str | None:
        """Why it must be taken for frozen, if it must."""
        if now - self._heard_at > FROZEN_AFTER:
            return f"sent no heartbeat for {FROZEN_AFTER:g} s"
        if self._calls:  # capturing graphs, for one, counts no progress
            limit, oldest = self._settings.load_timeout_s, next(iter(self._calls.values()))
            return f"spent {limit:g} s on an admin change" if now - oldest.since > limit else None
        limit = max(FROZEN_AFTER, self.ready.step_patience)
        return f"made no progress for {limit:g} s" if now - self._moved_at > limit else None

    def ease_memory(self, now: float) -> None:
        before = self.pressure.level
        if not self.pressure.update(now):
            return
        self.configure(self._settings)
        level, cache = self.pressure.level, self.scheduler.cache
        if self.beat.spare_bytes is not None:  # a GPU's pool is one tensor, so this frees nothing
            cache.max_idle = 0 if level else self.ready.prefix_blocks
            cache.trim()
            if level >= before:
                self.send(m.GiveBack(sorted(cache.unused)))
        if not before:
            log.warning("short of memory, so batches shrink", worker=self.ready.worker)
        elif not level:
            log.info("memory has recovered", worker=self.ready.worker)

    def _limits(self) -> Limits:
        most, level = self.capacity, self.pressure.level
        size, tokens = most.sequences, max(1, most.tokens >> level)
        if self.ready.spare_bytes is not None:  # on a GPU, preempting would free nothing
            size = max(1, size >> level)
        window = self._settings.batch_window_ms / 1000
        return Limits(size, tokens, most.samples, self.ready.steps_in_flight, window)
