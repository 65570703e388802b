"""One incarnation of a worker, as the scheduler sees it from the moment that it is ready."""

import itertools
from dataclasses import dataclass

import structlog

from minivllm.errors import RequestError
from minivllm.scheduler.kv_cache import KVCacheManager
from minivllm.scheduler.ledger import Ledger
from minivllm.scheduler.plan import Limits, Plan
from minivllm.scheduler.pressure import Pressure
from minivllm.scheduler.queue import Queue
from minivllm.scheduler.scheduler import Scheduler
from minivllm.scheduler.speculation import Speculation
from minivllm.settings import Settings
from minivllm.wire import messages as m
from minivllm.wire.loop import Tell

FROZEN_AFTER = 4.0  # seconds with no heartbeat, or with work in hand and no progress
MIN_FREE_MB = 256

log = structlog.get_logger()


@dataclass
class Errand:
    """A chore that the worker has been given."""

    since: float
    done: m.Done | None = None


class Replica:
    def __init__(
        self, ready: m.WorkerReady, settings: Settings, ledger: Ledger, tell: Tell, now: float
    ) -> None:
        self.ready, self.tell, self.since, self._settings = ready, tell, now, settings
        self.capacity, self.pressure = ready.capacity, Pressure()
        self.beat = m.Heartbeat(ready.worker, -1, None, ready.spare_bytes)
        self.steps = 0
        cache = KVCacheManager(ready.blocks, ready.block_size, ready.prefix_blocks)
        self.scheduler = Scheduler(
            cache, self._limits(), Queue(settings.queue_aging_s), ledger, tell
        )
        if terms := ready.guessing:
            self.scheduler.speculation = Speculation(terms, settings.min_acceptance, ledger.gain)
        self._heard_at = self._moved_at = now
        self._errands: dict[int, Errand] = {}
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

    def apply(self, result: m.StepResult, now: float) -> Plan:
        self.steps += 1
        self._moved_at = now
        if result.short_of_memory:
            self.pressure.note_shortage(now)
        return self.scheduler.apply(result, now)

    def ask(self, order: m.Order, now: float) -> Errand:
        self._errands[ticket := next(self._tickets)] = errand = Errand(now)
        self.tell(m.Chore(ticket, order))
        return errand

    def done(self, done: m.Done, now: float) -> None:
        self._errands.pop(done.ticket).done = done
        self._moved_at = now
        if done.capacity:
            self.capacity = done.capacity
            self.configure(self._settings)

    def give_up_errands(self, reason: str) -> None:
        error = RequestError(reason, "worker_lost", status=503)
        for ticket, errand in self._errands.items():
            errand.done = m.Done(self.ready.worker, ticket, m.Refused.because("", error))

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
        if self._errands:  # capturing graphs, for one, counts no progress
            limit, oldest = self._settings.load_timeout_s, next(iter(self._errands.values()))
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
                self.tell(m.GiveBack(sorted(cache.unused)))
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
        return Limits(size, tokens, most.draws, self.ready.steps_in_flight, window)
