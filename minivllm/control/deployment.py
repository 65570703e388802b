"""The loaded models. Each shares its requests out among its workers, and outlives any of them."""

import itertools
import math
from dataclasses import dataclass, field

from minivllm.control.fleet import Fleet, FleetContext
from minivllm.control.replica import Replica
from minivllm.control.routing import choose_worker, rebalance
from minivllm.errors import RequestError
from minivllm.scheduler.scheduler import Scheduler
from minivllm.scheduler.sequence import Sequence
from minivllm.scheduler.tracker import RequestTracker
from minivllm.settings import Settings
from minivllm.wire import messages as m

MAX_CRASHES_ALONE = 2  # of workers that ran only one suspect request, before that request fails


class Deployment:
    def __init__(self, manifest: m.Manifest, context: FleetContext, weight_bytes: int) -> None:
        self.manifest = manifest
        self.weight_bytes = weight_bytes
        self.switch = m.Switch(manifest.name, 0)  # the last that went round the ring for it
        self.tracker = RequestTracker(resumable=context.detect_freezes)
        self.fleet = Fleet(manifest, context, self.tracker, self._on_worker_lost)
        self.unrouted: dict[str, Sequence] = {}  # until a worker is there to take them
        self.past_evictions = 0  # of workers that are gone
        self.progressed_at = -math.inf  # on any worker
        self._context = context
        self._turns = itertools.count()

    @property
    def schedulers(self) -> list[Scheduler]:
        return [slot.replica.scheduler for slot in self.fleet.slots if slot.replica]

    @property
    def storing(self) -> bool:
        """Whether every request has ended, and the disk has yet to get what they computed."""
        tiers = (replica.disk for replica in self.fleet.replicas.values())
        return not self.tracker.open and any(disk and disk.busy for disk in tiers)

    def add_request(self, request: m.TokenizedRequest, now: float) -> None:
        self.unrouted |= self.tracker.add(request, now)

    def resume(self, request: m.TokenizedRequest, resume: m.Resume, now: float) -> None:
        self.unrouted |= self.tracker.resume(request, resume, now)

    def drop_requests(self) -> None:
        """End every request unheard. What they have computed stays in the prefix cache."""
        for sequences in list(self.tracker.open.values()):
            for sequence in list(sequences.values()):
                self._finish(sequence)
        self.tracker.take_outputs()

    def abort(self, abort: m.Abort) -> None:
        sequences = self.tracker.open.get(abort.id, {})
        for choice in abort.choices:
            if sequence := sequences.get(m.make_sequence_id(abort.id, choice)):
                self._finish(sequence)

    def fail(self, request_id: str, error: RequestError) -> None:
        if sequences := self.tracker.open.get(request_id):
            self.tracker.outputs.failed.append(m.RequestFailed.from_error(request_id, error))
            for sequence in list(sequences.values()):
                self._finish(sequence)

    def fail_stuck_requests(self, now: float) -> None:
        """Fail the requests that have queued too long, and all of them if no worker can start."""
        timeout = self._context.settings.queue_timeout_s
        if not self.fleet.replicas:  # a restart may take longer, and has its own limit below
            self.progressed_at = now
        if self._context.queue_limited or self.progressed_at <= now - timeout:
            for request_id in self.tracker.unstarted_since(now - timeout):
                message = f"the request did not start within the queue_timeout_s of {timeout:g}"
                self.fail(request_id, RequestError(message, "queue_timeout", status=408))
        if self.unrouted and (cause := self.fleet.outage(now)):
            error = RequestError(f"no worker could be restarted: {cause}", "no_worker", status=503)
            for request_id in list(self.tracker.open):
                self.fail(request_id, error)

    def dispatch(self, more_follow: bool, now: float) -> None:
        """Route the new sequences, and send each worker as many steps as it can take."""
        if not (schedulers := self.schedulers):
            return
        if self.unrouted:
            routing = self._context.settings.routing
            for sequence in sorted(self.unrouted.values(), key=lambda s: (s.priority, s.serial)):
                choose_worker(schedulers, sequence, routing, self._turns).waiting.add(sequence)
            self.unrouted = {}
        if several := len(schedulers) > 1:
            rebalance(schedulers, now)
        self._send_steps(more_follow, now)
        if several and rebalance(schedulers, now):  # only now is it known which workers are full
            self._send_steps(more_follow, now)

    def _send_steps(self, more_follow: bool, now: float) -> None:
        for replica in self.fleet.replicas.values():
            replica.scheduler.more_follow = more_follow
            while step := replica.scheduler.schedule(now):
                replica.send(step)
            if replica.disk:
                replica.disk.flush()

    def _finish(self, sequence: Sequence) -> None:
        if not self.unrouted.pop(sequence.id, None):
            next(each for each in self.schedulers if sequence in each).remove(sequence)
        self.tracker.finish(sequence)

    def _on_worker_lost(self, replica: Replica, crashed: bool) -> None:
        """Reroute the worker's sequences. They keep their tokens, and their KV is recomputed."""
        scheduler = replica.scheduler
        sequences = (*scheduler.running.values(), *scheduler.waiting)
        self.unrouted |= {each.id: each for each in sequences if not each.internal}
        self._context.past_preemptions += scheduler.preemptions
        self.past_evictions += replica.evictions
        if crashed:
            self._count_crash(scheduler.sequences_in_flight())

    def _count_crash(self, in_flight: set[Sequence]) -> None:
        alone = len({sequence.request_id for sequence in in_flight}) == 1
        for sequence in in_flight:
            sequence.crashes_alone += alone and sequence.suspect
            sequence.crashes += 1
            if sequence.crashes_alone >= MAX_CRASHES_ALONE and not sequence.finished:
                message = f"{sequence.crashes} workers died on this request, even with it alone"
                self.fail(sequence.request_id, RequestError(message, "request_failed", status=500))


@dataclass(eq=False)
class Cluster(FleetContext):
    """What stands behind one model's name: its live settings, and its deployments."""

    now: float = 0  # the time of the last flush
    epoch: int = 0  # the last whose marker this stage has passed on
    deployments: dict[int, Deployment] = field(default_factory=dict)  # by instance: two in a swap
    current: Deployment | None = None  # the one that new requests get

    def configure(self, settings: Settings) -> None:
        self.settings = settings
        for replica in self.replicas():
            replica.configure(settings)

    def replicas(self) -> list[Replica]:
        return [r for each in self.deployments.values() for r in each.fleet.replicas.values()]

    def find(self, worker: str) -> tuple[Deployment, Replica] | None:
        """Look a worker up by name. One that was killed is not found, whatever it still sends."""
        for deployment in self.deployments.values():
            if replica := deployment.fleet.replicas.get(worker):
                return deployment, replica
        return None
