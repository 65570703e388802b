"""Keep a number of workers alive for one model: start them, watch them, and restart them."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from msgspec.structs import replace

from minivllm.control.replica import Replica
from minivllm.scheduler.tracker import RequestTracker
from minivllm.settings import Settings
from minivllm.utils.logs import log
from minivllm.wire import messages as m

FIRST_DELAY, LONGEST_DELAY = 0.5, 30.0  # seconds before a second restart in a row, and at most
STEADY_AFTER = 10.0  # seconds; a worker that lasts this long, or does a step, ends the back-off
FAILED_LOADS = 3  # in a row, by every worker, before requests stop waiting for one


@dataclass(eq=False)
class WorkerSlot:
    """A worker's id and history, which outlive each of its processes."""

    id: int
    status: Literal["loading", "ready", "frozen", "restarting", "stopping"] = "restarting"
    deadline: float = 0  # when to start a process, or to give up on its loading
    spawn: m.Spawn | None = None  # the message that started its present process
    pid: int | None = None
    node: str | None = None  # its machine's address, on Ray
    replica: Replica | None = None
    restarts: int = 0
    failures: int = 0  # in a row
    failed_loads: int = 0  # in a row
    last_error: str | None = None


@dataclass(eq=False)
class FleetContext:
    """What a model's fleets share. The outbox and the incarnations are those of all models."""

    settings: Settings
    detect_freezes: bool  # false in one process, where no worker has a heartbeat
    outbox: list[m.Outgoing] = field(default_factory=list)
    incarnations: Counter[int] = field(default_factory=Counter)  # by worker id, as is the next
    restarts: Counter[int] = field(default_factory=Counter)
    past_preemptions: int = 0  # of workers that are gone
    alias: str = ""

    @property
    def batch_limits(self) -> m.BatchLimits:
        return m.BatchLimits(self.settings.max_batch_size, self.settings.max_batch_tokens)

    @property
    def queue_limited(self) -> bool:
        """Whether the operator has set `queue_timeout_s`, which then holds even under progress."""
        return "queue_timeout_s" in self.settings.model_fields_set

    def send(self, receiver: str, message: m.Message) -> None:
        self.outbox.append((receiver, message))


@dataclass(eq=False)
class Fleet:
    manifest: m.Manifest
    context: FleetContext
    tracker: RequestTracker
    on_loss: Callable[[Replica, bool], None]  # the flag says whether the worker crashed
    slots: list[WorkerSlot] = field(default_factory=list)
    stopping: list[WorkerSlot] = field(default_factory=list)  # until their processes have exited
    replicas: dict[str, Replica] = field(default_factory=dict)
    max_model_len: int | None = None  # once it is promised, every worker must offer it
    adapters: dict[str, m.Adapter] = field(default_factory=dict)  # by digest; every worker has all
    _had_worker_at: float = math.inf
    _numerics: str = ""  # of the first worker
    _rivals: int = 0  # other models' workers that have work to do

    def add_workers(self, count: int) -> list[WorkerSlot]:
        taken = {slot.id for slot in self.slots}
        unused = (number for number in itertools.count() if number not in taken)
        added = [WorkerSlot(number) for number in itertools.islice(unused, count)]
        self.slots = sorted(self.slots + added, key=lambda slot: slot.id)
        return added

    def adopt(self, spawn: m.Spawn, now: float) -> bool:
        """Take over a lost scheduler's worker, if it is wanted. One on Ray admits no new key."""
        settings = self.context.settings
        wanted = len(self.slots) < settings.workers and settings.launcher == "local"
        if not wanted or any(slot.id == spawn.worker_id for slot in self.slots):
            return False
        spawn = replace(spawn, limits=self.context.batch_limits)
        self.slots.append(
            WorkerSlot(spawn.worker_id, "loading", now + settings.load_timeout_s, spawn)
        )
        self.context.send(spawn.child, m.Adopt(spawn.limits, list(self.adapters)))
        return True

    def resize_pools(self, now: float) -> bool:
        """Have the workers on GPUs size their pools again. Their sequences are computed anew."""
        resized = False
        for slot in self.slots:
            if (replica := slot.replica) and not replica.ready.pool_on_host:
                self._retire(slot, "the KV pool was resized", crashed=False)
                slot.status, slot.deadline = "loading", now + self.context.settings.load_timeout_s
                replica.send(m.Adopt(self.context.batch_limits, list(self.adapters), resize=True))
                resized = True
        return resized

    def children(self) -> list[str]:
        return [slot.spawn.child for slot in (*self.slots, *self.stopping) if slot.spawn]

    def remove_workers(self, slots: list[WorkerSlot]) -> None:
        """Stop these workers. Their sequences go on elsewhere, as after a crash."""
        self.slots = [slot for slot in self.slots if slot not in slots]
        for slot in slots:
            if slot.spawn:
                self._kill(slot, "the worker was removed", crashed=False)
                slot.status = "stopping"
                self.stopping.append(slot)
        self._share_cores()

    def set_rivals(self, count: int) -> None:
        if count != self._rivals:
            self._rivals = count
            self._share_cores()

    def on_message(self, message: m.Spawned | m.WorkerReady | m.Exited, now: float) -> None:
        child = message.worker if isinstance(message, m.WorkerReady) else message.child
        for slot in (*self.slots, *self.stopping):
            if slot.spawn and slot.spawn.child == child:
                if isinstance(message, m.Spawned):
                    slot.pid = message.pid
                    slot.node = message.address.host if message.address else None
                elif isinstance(message, m.Exited):
                    self._on_exit(slot, message.reason or f"{child} exited", now)
                    if message.with_executor:
                        slot.failed_loads = slot.failures = slot.deadline = 0
                elif slot.status == "loading":
                    self._on_ready(slot, slot.spawn, message, now)

    def check_health(self, now: float) -> None:
        if not self.slots or self._had_worker_at > now:
            self._had_worker_at = now
        for slot in self.slots:
            if slot.replica:
                self._had_worker_at = now
                slot.replica.adapt_to_memory_pressure(now)
                if self.context.detect_freezes and (reason := slot.replica.freeze_reason(now)):
                    self._on_freeze(slot, reason, now)
            elif slot.status == "restarting" and now >= slot.deadline:
                self._spawn(slot, now)
            elif slot.status == "loading" and now >= slot.deadline and self.context.detect_freezes:
                what = "did not load" if slot.pid else "was given no place to run"
                self._on_freeze(slot, f"{what} in {self.context.settings.load_timeout_s:g} s", now)

    def outage(self, now: float) -> str | None:
        """Return why requests should stop waiting for a worker, if so. Restarts still go on."""
        if self.replicas or not self.slots:
            return None
        failing = all(slot.failed_loads >= FAILED_LOADS for slot in self.slots)
        if failing or now - self._had_worker_at > self.context.settings.load_timeout_s:
            return self.slots[0].last_error or "it is still loading"
        return None

    def _spawn(self, slot: WorkerSlot, now: float) -> None:
        self.context.incarnations[slot.id] += 1
        name = f"worker-{slot.id}.{self.context.incarnations[slot.id]}"
        limits = self.context.batch_limits
        slot.spawn = m.Spawn(
            name,
            slot.id,
            self.manifest,
            len(self.slots),
            limits,
            self.max_model_len,
            alias=self.context.alias,
        )
        slot.status = "loading"
        slot.deadline = now + self.context.settings.load_timeout_s
        self.context.send(m.EXECUTOR, slot.spawn)

    def _on_ready(self, slot: WorkerSlot, spawn: m.Spawn, ready: m.WorkerReady, now: float) -> None:
        self._numerics = self._numerics or ready.numerics
        if slot.node and ready.numerics != self._numerics:  # it would change the streams it took
            unlike = f"({ready.numerics}) unlike the other workers ({self._numerics})"
            return self._on_freeze(slot, f"on {slot.node} computes {unlike}", now)
        send = functools.partial(self.context.send, ready.worker)
        slot.replica = Replica(ready, self.context.settings, self.tracker, send, now)
        slot.replica.cache_computed()
        slot.status = "ready"
        slot.pid = ready.pid
        slot.failed_loads = 0
        self.replicas[ready.worker] = slot.replica
        self._had_worker_at = now
        if spawn.limits != self.context.batch_limits:  # they changed while it loaded
            slot.replica.call(self.context.batch_limits, now)
        for adapter in self.adapters.values():  # the worker loads these before its first step
            slot.replica.call(m.LoadAdapter(adapter), now)
        self._share_cores()

    def _share_cores(self) -> None:
        neighbours = Counter(slot.node for slot in self.slots)
        for slot in self.slots:
            if slot.replica:
                slot.replica.send(m.Share(neighbours[slot.node] + self._rivals))

    def _on_freeze(self, slot: WorkerSlot, reason: str, now: float) -> None:
        """Kill the worker, but replace it only once it has exited, so that its memory is free."""
        assert slot.spawn
        self._on_failure(slot, f"{slot.spawn.child} {reason}", now)
        slot.status = "frozen"

    def _on_exit(self, slot: WorkerSlot, reason: str, now: float) -> None:
        if slot.status == "stopping":
            self.stopping.remove(slot)
            return
        if slot.status != "frozen":
            self._on_failure(slot, reason, now)
        slot.status = "restarting"
        slot.spawn = slot.pid = slot.node = None
        slot.restarts += 1
        self.context.restarts[slot.id] += 1

    def _on_failure(self, slot: WorkerSlot, reason: str, now: float) -> None:
        slot.last_error = reason
        if slot.replica is None:
            slot.failed_loads += 1
        elif slot.replica.steps or now - slot.replica.ready_at >= STEADY_AFTER:
            slot.failures = 0
        delay = slot.failures and min(FIRST_DELAY * 2 ** min(slot.failures - 1, 16), LONGEST_DELAY)
        slot.failures += 1
        slot.deadline = now + delay
        if slot.replica or slot.restarts:  # a first load's failure goes to whoever asked for it
            log.error("lost a worker", cause=reason, restart_in_s=delay)
        self._kill(slot, reason, crashed=True)

    def _kill(self, slot: WorkerSlot, reason: str, crashed: bool) -> None:
        assert slot.spawn
        self.context.send(m.EXECUTOR, m.Kill(slot.spawn.child))
        self._retire(slot, reason, crashed)
        self.context.send(slot.spawn.child, m.HangUp())

    def _retire(self, slot: WorkerSlot, reason: str, crashed: bool) -> None:
        if replica := slot.replica:
            slot.replica = None
            del self.replicas[replica.ready.worker]
            replica.fail_calls(reason)
            self.on_loss(replica, crashed)
