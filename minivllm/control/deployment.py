"""One loaded model: its requests, shared out among its workers, and kept when a worker is lost."""

from minivllm.control.fleet import Fleet, Site
from minivllm.control.replica import Replica
from minivllm.control.routing import Router, rebalance
from minivllm.errors import RequestError
from minivllm.scheduler.scheduler import Scheduler
from minivllm.scheduler.sequence import Sequence
from minivllm.scheduler.tracker import RequestTracker
from minivllm.settings import Settings
from minivllm.wire import messages as m

DEATHS_ALONE = 2  # of workers that ran only this sequence, before its request fails


class Deployment:
    def __init__(self, manifest: m.Manifest, settings: Settings, site: Site) -> None:
        self.manifest, self.tracker = manifest, RequestTracker()
        self.fleet = Fleet(manifest, settings, site, self.tracker, self._take_back)
        self.unplaced: dict[str, Sequence] = {}  # until a worker is there to take them
        self.lost_preemptions = self.lost_evictions = 0  # counted by workers that are gone
        self._router = Router()

    @property
    def schedulers(self) -> list[Scheduler]:
        return [slot.replica.scheduler for slot in self.fleet.slots if slot.replica]

    def configure(self, settings: Settings) -> None:
        self.fleet.settings = settings
        for replica in self.fleet.replicas.values():
            replica.configure(settings)

    def add(self, task: m.TokenizedRequest, now: float) -> None:
        self.unplaced |= {sequence.id: sequence for sequence in self.tracker.enter(task, now)}

    def abort(self, abort: m.Abort) -> None:
        sequence_requests = self.tracker.open.get(abort.id, {})
        for choice in abort.choices:
            if sequence := sequence_requests.get(m.make_sequence_id(abort.id, choice)):
                self._end(sequence)

    def fail(self, request: str, error: RequestError) -> None:
        if sequence_requests := self.tracker.open.get(request):
            self.tracker.outputs.failed.append(m.RequestFailed.because(request, error))
            for sequence in list(sequence_requests.values()):
                self._end(sequence)

    def refuse_the_hopeless(self, now: float) -> None:
        timeout = self.fleet.settings.queue_timeout_s
        for request in self.tracker.unstarted_since(now - timeout):
            message = f"the request did not start within the queue_timeout_s of {timeout:g}"
            self.fail(request, RequestError(message, "queue_timeout", status=408))
        if self.unplaced and (cause := self.fleet.outage(now)):
            error = RequestError(f"no worker could be restarted: {cause}", "no_worker", status=503)
            for request in list(self.tracker.open):
                self.fail(request, error)

    def feed_workers(self, more_follow: bool, now: float) -> None:
        if not (schedulers := self.schedulers):
            return
        if self.unplaced:
            for sequence in sorted(self.unplaced.values(), key=lambda s: (s.priority, s.serial)):
                chosen = self._router.choose(schedulers, sequence, self.fleet.settings.routing)
                chosen.waiting.add(sequence)
            self.unplaced = {}
        if several := len(schedulers) > 1:
            rebalance(schedulers, now)
        self._plan(more_follow, now)
        if several and rebalance(schedulers, now):  # only now is it known who is full
            self._plan(more_follow, now)

    def _plan(self, more_follow: bool, now: float) -> None:
        for replica in self.fleet.replicas.values():
            replica.scheduler.more_follow = more_follow
            while step := replica.scheduler.plan(now):
                replica.send(step)

    def _end(self, sequence: Sequence) -> None:
        if not self.unplaced.pop(sequence.id, None):
            next(each for each in self.schedulers if each.holds(sequence)).withdraw(sequence)
        self.tracker.release(sequence)

    def _take_back(self, replica: Replica, crashed: bool) -> None:
        """Its sequences keep the tokens that have come back, and the rest is computed again."""
        scheduler = replica.scheduler
        self.unplaced |= {
            each.id: each for each in (*scheduler.running.values(), *scheduler.waiting)
        }
        self.lost_preemptions += scheduler.preemptions
        self.lost_evictions += scheduler.cache.evictions
        if crashed:
            self._blame(scheduler.in_hand())

    def _blame(self, present: set[Sequence]) -> None:
        alone = len({sequence.request_id for sequence in present}) == 1
        for sequence in present:
            sequence.deaths_alone += alone and sequence.suspect
            sequence.deaths += 1
            if sequence.deaths_alone >= DEATHS_ALONE and not sequence.finished:
                message = f"{sequence.deaths} workers died on this request, even with it alone"
                self.fail(sequence.request_id, RequestError(message, "request_failed", status=500))
