"""The scheduler's side of the ring: it hands each message to its owner, then feeds the workers."""

from minivllm.control.changes import Changes
from minivllm.control.cluster import Cluster
from minivllm.control.deployment import Deployment
from minivllm.control.meter import Meter
from minivllm.control.replica import Replica
from minivllm.control.report import stats
from minivllm.settings import Settings
from minivllm.wire import messages as m
from minivllm.wire.loop import Stage

TICK = 0.25  # seconds between looks at the deadlines, and between Stats while there is work
IDLE_REPORT = 1.0  # seconds between Stats otherwise
OWN_PAUSE = 1.5  # seconds between flushes that show that this process was itself held up


class SchedulerStage(Stage):
    def __init__(self, settings: Settings, in_process: bool = False) -> None:
        self.cluster = Cluster(settings, watchful=not in_process)
        self._changes, self._meter = Changes(self.cluster), Meter(log_batches=not in_process)
        self._more_follow = False
        self._roster: object = None  # the workers' statuses as last reported
        self._reported_at, self._report_after = 0.0, 0.0

    def handle(self, message: m.Message, now: float) -> list[m.Outgoing]:
        deployments = self.cluster.deployments
        match message:
            case m.ModelRunnerOutput() | m.Heartbeat() | m.Compiled() | m.CallResult():
                if found := self.cluster.find(message.worker):
                    self._from_worker(message, *found, now)
            case m.Admit(tasks, more_follow):
                self._more_follow = more_follow
                for task in tasks:
                    deployments[task.shared.instance].add(task, now)
            case m.Abort():
                for deployment in deployments.values():
                    deployment.abort(message)
            case m.RequestFailed():
                self.cluster.send(m.DETOKENIZER, message)
            case m.Admin():
                self._changes.ask(message)
            case m.Spawned() | m.WorkerReady() | m.Exited():
                self._changes.on_message(message)
                for deployment in deployments.values():
                    deployment.fleet.on_message(message, now)
            case m.Prepared() | m.ModelLoaded() | m.Switch():
                self._changes.on_message(message)
            case _:
                return super().handle(message, now)
        if not isinstance(message, m.Heartbeat):
            self._report_after = min(self._report_after, TICK)
        return []

    def flush(self, now: float) -> list[m.Outgoing]:
        cluster = self.cluster
        if now - cluster.now > OWN_PAUSE:
            for replica in cluster.replicas():
                replica.excuse(now)
        cluster.now, self.wake_at = now, now + TICK
        answers = self._changes.advance()
        for deployment in cluster.deployments.values():
            self._serve(deployment, now)
        self._report(now, at_once=bool(answers))  # so that an answer finds the figures up to date
        mail, cluster.mail = cluster.mail, []
        return mail + [
            (m.FRONTEND if isinstance(a, m.Fatal) else m.DETOKENIZER, a) for a in answers
        ]

    def _from_worker(
        self, message: m.FromWorker, deployment: Deployment, replica: Replica, now: float
    ) -> None:
        match message:
            case m.ModelRunnerOutput():
                self._meter.count_step(replica.apply(message, now), message, now)
            case m.Heartbeat():
                replica.heartbeat(message, now)
            case m.Compiled(failure=m.RequestFailed() as failure):
                deployment.fail(message.request, failure.error())
            case m.Compiled():
                replica.scheduler.gate.on_message(message)
            case m.CallResult():
                replica.done(message, now)

    def _serve(self, deployment: Deployment, now: float) -> None:
        deployment.fleet.check_health(now)
        deployment.refuse_the_hopeless(now)
        deployment.feed_workers(self._more_follow, now)
        if outputs := deployment.tracker.take_outputs():
            self.cluster.send(m.DETOKENIZER, outputs)
            self._report_after = min(self._report_after, TICK)
        for scheduler in deployment.schedulers if self._more_follow else ():
            if now < (window_end := scheduler.window_end()):
                self.wake_at = min(self.wake_at, window_end)

    def _report(self, now: float, at_once: bool) -> None:
        if not (current := self.cluster.current):
            return
        roster = [(slot.status, slot.pid) for slot in current.fleet.slots]
        if at_once or roster != self._roster or now >= self._reported_at + self._report_after:
            self._roster, self._reported_at, self._report_after = roster, now, IDLE_REPORT
            self.cluster.send(m.DETOKENIZER, stats(self.cluster, current, self._meter, now))
        self.wake_at = min(self.wake_at, self._reported_at + self._report_after)
