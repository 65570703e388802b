"""The scheduler's stage of the ring: it hands each message to its owner, then sends out steps."""

from minivllm.control.changes import ChangeQueue
from minivllm.control.deployment import Cluster, Deployment
from minivllm.control.report import StepMetrics, stats
from minivllm.settings import Settings
from minivllm.wire import messages as m
from minivllm.wire.loop import Stage

TICK = 0.25  # seconds between checks of the deadlines, and between Stats while there is work
IDLE_REPORT = 1.0  # seconds between Stats otherwise
OWN_PAUSE = 1.5  # seconds between flushes that show that this process was itself held up


class SchedulerStage(Stage):
    def __init__(self, settings: Settings, in_process: bool = False) -> None:
        self.cluster = Cluster(settings, detect_freezes=not in_process)
        self._changes = ChangeQueue(self.cluster)
        self._metrics = StepMetrics(log_batches=not in_process)
        self._in_process = in_process
        self._more_follow = False
        self._statuses: object = None  # of the workers, as last reported
        self._reported_at = self._report_after = 0.0

    def handle(self, message: m.Message, now: float) -> list[m.Outgoing]:
        deployments = self.cluster.deployments
        match message:
            case _ if isinstance(message, m.FromWorker):
                self._on_worker_message(message, now)
            case m.Admit(requests, more_follow):
                self._more_follow = more_follow
                for request in requests:
                    deployments[request.shared.instance].add_request(request, now)
            case m.Abort():
                for deployment in deployments.values():
                    deployment.abort(message)
            case m.RequestFailed():
                self.cluster.send(m.DETOKENIZER, message)
            case m.Admin():
                self._changes.submit(message)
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
        if now - cluster.now > OWN_PAUSE:  # so the workers' silence shows nothing
            for replica in cluster.replicas():
                replica.reset_timeouts(now)
        cluster.now = now
        self.wake_at = now + TICK
        answers = self._changes.advance()
        for deployment in cluster.deployments.values():
            self._serve(deployment, now)
        self._report(now, at_once=bool(answers))  # so that an answer finds the figures up to date
        outgoing, cluster.outbox = cluster.outbox, []
        return outgoing + answers

    def _on_worker_message(self, message: m.FromWorker, now: float) -> None:
        if not (found := self.cluster.find(message.worker)):
            return
        deployment, replica = found
        match message:
            case m.ModelRunnerOutput():
                deployment.progressed_at = now
                self._metrics.record(replica.on_output(message, now), message, now)
            case m.Heartbeat():
                if replica.scheduler.in_flight and message.progress != replica.heartbeat.progress:
                    deployment.progressed_at = now
                replica.on_heartbeat(message, now)
            case m.Compiled(failure=m.RequestFailed() as failure):
                deployment.fail(message.request, failure.error())
            case m.Compiled():
                replica.scheduler.grammars.on_compiled(message)
            case m.CallResult():
                replica.on_call_result(message, now)
            case _ if replica.disk:
                if isinstance(message, m.DiskLoaded):
                    deployment.progressed_at = now
                replica.disk.on_message(message)

    def _serve(self, deployment: Deployment, now: float) -> None:
        deployment.fleet.check_health(now)
        deployment.fail_stuck_requests(now)
        deployment.dispatch(self._more_follow, now)
        held = self._in_process and deployment.storing  # there, nothing runs once a call returns
        if not held and (outputs := deployment.tracker.take_outputs()):
            self.cluster.send(m.DETOKENIZER, outputs)
            self._report_after = min(self._report_after, TICK)
        for scheduler in deployment.schedulers if self._more_follow else ():
            if now < (window_end := scheduler.batch_window_end()):
                self.wake_at = min(self.wake_at, window_end)

    def _report(self, now: float, at_once: bool) -> None:
        if not (current := self.cluster.current):
            return
        statuses = [(slot.status, slot.pid) for slot in current.fleet.slots]
        if at_once or statuses != self._statuses or now >= self._reported_at + self._report_after:
            self._statuses = statuses
            self._reported_at = now
            self._report_after = IDLE_REPORT
            self.cluster.send(m.DETOKENIZER, stats(self.cluster, current, self._metrics, now))
        self.wake_at = min(self.wake_at, self._reported_at + self._report_after)
