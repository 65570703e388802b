"""The scheduler's side of the ring: it brings the model up, feeds the worker and reports."""

from minivllm.scheduler.meter import Meter
from minivllm.scheduler.replica import Replica
from minivllm.settings import EngineSettings
from minivllm.wire import messages as m
from minivllm.wire.loop import Stage
from minivllm.wire.parts import Manifest, Message

BUSY_REPORT, IDLE_REPORT = 0.25, 1.0  # seconds between Stats
WORKER_ID, INSTANCE = 0, 1


class SchedulerStage(Stage):
    def __init__(self, settings: EngineSettings, window: float, log_batches: bool) -> None:
        self._settings, self._window = settings, window
        self._meter = Meter(log_batches)
        self._asked = False
        self._manifest: Manifest | None = None
        self._replica: Replica | None = None
        self._serving = False
        self._reported_at, self._report_after = 0.0, 0.0

    def handle(self, message: Message, now: float) -> list[m.Outgoing]:
        match message, self._replica:
            case m.StepResult() as result, Replica() as replica:
                self._meter.count_step(replica.scheduler.apply(result), result, now)
            case m.Admit(tasks, more_follow), Replica() as replica:
                for task in tasks:
                    replica.add(task, now)
                replica.scheduler.more_follow = more_follow
            case m.Abort() as abort, Replica() as replica:
                replica.abort(abort)
            case m.Compiled(request, None), Replica() as replica:
                replica.compiled(request, now)
            case m.Compiled(request, m.Refused() as refused), Replica() as replica:
                replica.gate.drop(request)
                return [(m.DETOKENIZER, refused)]
            case m.Heartbeat() as beat, Replica() as replica:
                replica.heartbeat(beat, now)
                return []
            case m.Refused(), _:
                return [(m.DETOKENIZER, message)]
            case _:
                return self._bring_up(message, now)
        self._report_after = min(self._report_after, BUSY_REPORT)
        return []

    def flush(self, now: float) -> list[m.Outgoing]:
        if not self._asked:
            self._asked, settings = True, self._settings
            return [
                (m.EXECUTOR, m.Prepare("preparer", INSTANCE, settings.model, settings.revision))
            ]
        if self._replica is None:
            return []
        scheduler, out = self._replica.scheduler, list[m.Outgoing]()
        while step := scheduler.plan(now):
            out.append((self._replica.ready.worker, step))
        if outputs := scheduler.take_outputs():
            for started in outputs.started:
                self._meter.count_start(started)
            for job in outputs.released:
                self._replica.gate.release(job)
            out.append((m.DETOKENIZER, outputs))
        orders, self._replica.gate.orders = self._replica.gate.orders, []
        out += [(self._replica.ready.worker, order) for order in orders]
        if now >= self._reported_at + self._report_after:
            self._reported_at, self._report_after = now, IDLE_REPORT
            out.append((m.DETOKENIZER, self._stats(self._replica, now)))
        self.wake_at = self._reported_at + self._report_after
        if now < (window_end := scheduler.window_end()):
            self.wake_at = min(self.wake_at, window_end)
        return out

    def _bring_up(self, message: Message, now: float) -> list[m.Outgoing]:
        match message:
            case m.Prepared(manifest):
                self._manifest = manifest
                return [(m.EXECUTOR, m.Spawn(f"worker-{WORKER_ID}.1", WORKER_ID, manifest))]
            case m.WorkerReady() if self._manifest:
                self._replica = Replica(message, self._manifest, self._window, now)
                return [(m.DETOKENIZER, m.ModelLoaded(self._manifest, message.max_model_len))]
            case m.ModelLoaded():  # it has been round the ring
                self._serving, self._report_after = True, 0
                return []
            case m.Exited(_, reason):
                return [(m.FRONTEND, m.Fatal(reason))] if reason else []
        return super().handle(message, now)

    def _stats(self, replica: Replica, now: float) -> m.Stats:
        status = "frozen" if replica.frozen(now) else "ready" if self._serving else "loading"
        meter, figures = self._meter, replica.figures()
        figures["cache"]["hit_rate"] = meter.hit_rate
        worker = {"id": WORKER_ID, "pid": replica.ready.pid, "status": status}
        figures |= {
            "workers": [
                worker | {"model": replica.manifest.name, "gpu_memory": replica.gpu_memory}
            ],
            "throughput": meter.throughput(now),
            "totals": dict(meter.totals),
        }
        return m.Stats(status == "ready", figures)
