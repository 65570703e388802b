"""Keep a number of workers alive for one model: start them, watch them, and start them again."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from minivllm.control.replica import Replica
from minivllm.scheduler.tracker import RequestTracker
from minivllm.settings import Settings
from minivllm.utils.logs import log
from minivllm.wire import messages as m

FIRST_DELAY, LONGEST_DELAY = 0.5, 30.0  # seconds before a second restart in a row, and at most
STEADY_AFTER = 10.0  # seconds; a worker that lasts this long, or does a step, ends the back-off
FAILED_LOADS = 3  # in a row, by every worker, before requests stop waiting for one


def batch_limits(settings: Settings) -> m.BatchLimits:
    return m.BatchLimits(settings.max_batch_size, settings.max_batch_tokens)


@dataclass(eq=False)
class Slot:
    """A worker's id, which outlives its incarnations."""

    id: int
    status: Literal["loading", "ready", "frozen", "restarting", "stopping"] = "restarting"
    due: float = 0  # when to start it, or to give up on its loading
    order: m.Spawn | None = None  # of the process that it has now
    pid: int | None = None
    node: str | None = None  # its machine's address, on Ray
    replica: Replica | None = None
    restarts: int = 0
    setbacks: int = 0  # in a row
    failed_loads: int = 0  # in a row
    error: str | None = None  # the last


@dataclass(frozen=True)
class Site:
    """What the fleets of all models share."""

    send: Callable[[str, m.Message], None]
    incarnations: Counter[int]
    restarts: Counter[int]
    watchful: bool  # false in one process, where no worker has a heartbeat


class Fleet:
    def __init__(
        self,
        manifest: m.Manifest,
        settings: Settings,
        site: Site,
        tracker: RequestTracker,
        on_loss: Callable[[Replica, bool], None],  # also told whether it crashed
    ) -> None:
        self.manifest, self.settings = manifest, settings
        self.slots: list[Slot] = []
        self.leaving: list[Slot] = []  # until their processes have ended
        self.replicas: dict[str, Replica] = {}
        self.max_model_len: int | None = None  # once it is promised, every worker must offer it
        self._site, self._tracker, self._on_loss = site, tracker, on_loss
        self._manned_at = 0.0  # when it last had a worker
        self._numerics = ""  # of its first worker

    def grow(self, count: int) -> list[Slot]:
        taken = {slot.id for slot in self.slots}
        unused = (number for number in itertools.count() if number not in taken)
        added = [Slot(number) for number in itertools.islice(unused, count)]
        self.slots = sorted(self.slots + added, key=lambda slot: slot.id)
        return added

    def dismiss(self, slots: list[Slot]) -> None:
        """Their sequences go on elsewhere, as after a crash."""
        self.slots = [slot for slot in self.slots if slot not in slots]
        for slot in slots:
            if slot.order:
                self._cut_off(slot, "the worker was removed", crashed=False)
                slot.status = "stopping"
                self.leaving.append(slot)
        self._share_cores()

    def on_message(self, message: m.Spawned | m.WorkerReady | m.Exited, now: float) -> None:
        child = message.worker if isinstance(message, m.WorkerReady) else message.child
        for slot in (*self.slots, *self.leaving):
            if slot.order and slot.order.child == child:
                if isinstance(message, m.Spawned):
                    slot.pid, slot.node = (
                        message.pid,
                        message.address.host if message.address else None,
                    )
                elif isinstance(message, m.Exited):
                    self._exited(slot, message.reason or f"{child} exited", now)
                elif slot.status == "loading":
                    self._enlist(slot, slot.order, message, now)

    def check_health(self, now: float) -> None:
        for slot in self.slots:
            if slot.replica:
                self._manned_at = now
                slot.replica.ease_memory(now)
                if self._site.watchful and (symptom := slot.replica.symptom(now)):
                    self._frozen(slot, symptom, now)
            elif slot.status == "restarting" and now >= slot.due:
                self._spawn(slot, now)
            elif slot.status == "loading" and now >= slot.due and self._site.watchful:
                what = "did not load" if slot.pid else "was given no place to run"
                self._frozen(slot, f"{what} in {self.settings.load_timeout_s:g} s", now)

    def outage(self, now: float) -> str | None:
        """Why requests should wait no longer for a worker, if so. Restarts go on regardless."""
        if self.replicas or not self.slots:
            return None
        failing = all(slot.failed_loads >= FAILED_LOADS for slot in self.slots)
        if failing or now - self._manned_at > self.settings.load_timeout_s:
            return self.slots[0].error or "it is still loading"
        return None

    def _spawn(self, slot: Slot, now: float) -> None:
        self._site.incarnations[slot.id] += 1
        child = f"worker-{slot.id}.{self._site.incarnations[slot.id]}"
        shape = (len(self.slots), batch_limits(self.settings), self.max_model_len)
        slot.order = m.Spawn(child, slot.id, self.manifest, *shape)
        slot.status, slot.due = "loading", now + self.settings.load_timeout_s
        self._site.send(m.EXECUTOR, slot.order)

    def _enlist(self, slot: Slot, order: m.Spawn, ready: m.WorkerReady, now: float) -> None:
        self._numerics = self._numerics or ready.numerics
        if slot.node and ready.numerics != self._numerics:  # it would change the streams it took
            unlike = f"({ready.numerics}) unlike the other workers ({self._numerics})"
            return self._frozen(slot, f"on {slot.node} computes {unlike}", now)
        send = functools.partial(self._site.send, ready.worker)
        slot.replica = Replica(ready, self.settings, self._tracker, send, now)
        slot.status, slot.pid, slot.failed_loads = "ready", ready.pid, 0
        self.replicas[ready.worker], self._manned_at = slot.replica, now
        if order.limits != batch_limits(self.settings):  # they changed while it loaded
            slot.replica.ask(batch_limits(self.settings), now)
        self._share_cores()

    def _share_cores(self) -> None:
        neighbours = Counter(slot.node for slot in self.slots)
        for slot in self.slots:
            if slot.replica:
                slot.replica.send(m.Share(neighbours[slot.node]))

    def _frozen(self, slot: Slot, symptom: str, now: float) -> None:
        """It is replaced only once it has ended, so that its memory is free."""
        assert slot.order
        self._failed(slot, f"{slot.order.child} {symptom}", now)
        slot.status = "frozen"

    def _exited(self, slot: Slot, reason: str, now: float) -> None:
        if slot.status == "stopping":
            self.leaving.remove(slot)
            return
        if slot.status != "frozen":
            self._failed(slot, reason, now)
        slot.status, slot.order, slot.pid, slot.node = "restarting", None, None, None
        slot.restarts += 1
        self._site.restarts[slot.id] += 1

    def _failed(self, slot: Slot, reason: str, now: float) -> None:
        replica, slot.error = slot.replica, reason
        if replica is None:
            slot.failed_loads += 1
        elif replica.steps or now - replica.since >= STEADY_AFTER:
            slot.setbacks = 0
        delay = slot.setbacks and min(FIRST_DELAY * 2 ** min(slot.setbacks - 1, 16), LONGEST_DELAY)
        slot.setbacks, slot.due = slot.setbacks + 1, now + delay
        if replica or slot.restarts:  # a first load's failure is reported to whoever asked for it
            log.error("lost a worker", cause=reason, restart_in_s=delay)
        self._cut_off(slot, reason, crashed=True)

    def _cut_off(self, slot: Slot, reason: str, crashed: bool) -> None:
        assert slot.order
        self._site.send(m.EXECUTOR, m.Kill(slot.order.child))
        if replica := self.replicas.pop(slot.order.child, None):
            slot.replica = None
            replica.fail_calls(reason)
            replica.send(m.HangUp())
            self._on_loss(replica, crashed)
