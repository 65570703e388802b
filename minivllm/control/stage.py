"""The scheduler's stage of the ring: it hands each message to its owner, then sends out steps."""

import itertools
from collections import Counter

from msgspec.structs import replace

from minivllm.control.adoption import adopt_workers, restore_models
from minivllm.control.deployment import Cluster, Deployment
from minivllm.control.model import ModelControl
from minivllm.control.pixels import too_many_pixels
from minivllm.control.residency import Residency
from minivllm.settings import LIVE_SETTINGS, MAX_WORKERS, Settings, changed_settings
from minivllm.wire import codec
from minivllm.wire import messages as m
from minivllm.wire.loop import Stage

TICK = 0.25  # seconds between checks of the deadlines, and between Stats while there is work
IDLE_REPORT = 1.0  # seconds between Stats otherwise
OWN_PAUSE = 1.5  # seconds between flushes that show that this process was itself held up
NUMBERS = 1_000_000  # of model instances and of workers, for each process of this stage


class SchedulerStage(Stage):
    def __init__(self, settings: Settings, in_process: bool = False, restarts: int = 0) -> None:
        """A restarted stage gets its models from its first `Epoch`."""
        self.models: dict[str, ModelControl] = {}  # by alias; the main model's is ""
        self._residency = Residency(self.models)
        self._outbox: list[m.Outgoing] = []
        self._adopting = restarts > 0  # until the executor has listed its children
        instances = itertools.count(1 + NUMBERS * restarts)
        incarnations = Counter(dict.fromkeys(range(MAX_WORKERS), NUMBERS * restarts))
        for alias in ("", *settings.models):
            cluster = Cluster(settings.of_model(alias), not in_process, self._outbox, incarnations)
            cluster.alias = alias
            self.models[alias] = ModelControl(cluster, instances, self._residency.make_room)
        self.cluster = self.models[""].cluster
        self._passed_on = settings  # as the other models last inherited them
        self._in_process = in_process
        self._more_follow = False
        self._statuses: object = None  # of the workers, as last reported
        self._reported_at = self._report_after = 0.0

    def handle(self, message: m.Message, now: float) -> list[m.Outgoing]:
        models = self.models.values()
        match message:
            case _ if isinstance(message, m.FromWorker):
                any(model.on_worker_message(message, now) for model in models)
            case m.Admit(requests, more_follow):
                self._more_follow = more_follow
                self._admit(requests, now)
            case m.Resume():
                request = codec.decode(message.request)
                assert isinstance(request, m.TokenizedRequest)
                self._deployments()[request.shared.instance].resume(request, message, now)
            case m.Epoch():
                self._pass_on(message, now)
            case m.Abort():
                for deployment in self._deployments().values():
                    deployment.abort(message)
            case m.RequestFailed():
                self.cluster.send(m.DETOKENIZER, message)
            case m.Admin():
                self.models[message.model].changes.submit(message)
            case m.Spawned() | m.WorkerReady() | m.Exited() | m.Prepared():
                for model in models:
                    model.changes.on_message(message)
                if not isinstance(message, m.Prepared):
                    for deployment in self._deployments().values():
                        deployment.fleet.on_message(message, now)
            case m.ModelLoaded() | m.Switch():
                self.models[message.alias].changes.on_message(message)
            case _:
                return super().handle(message, now)
        if not isinstance(message, m.Heartbeat):
            self._report_after = min(self._report_after, TICK)
        return []

    def begin_epoch(self, epoch: m.Epoch) -> None:
        self._more_follow = False
        for deployment in self._deployments().values():
            deployment.drop_requests()

    def flush(self, now: float) -> list[m.Outgoing]:
        if not self._adopting:
            self._advance(now)
        outgoing = self._outbox.copy()
        self._outbox.clear()
        return outgoing

    def _advance(self, now: float) -> None:
        models = self.models.values()
        held_up = now - self.cluster.now > OWN_PAUSE  # so the workers' silence shows nothing
        for model in models:
            model.cluster.now = now
            for replica in model.cluster.replicas() if held_up else ():
                replica.reset_timeouts(now)
        if len(models) > 1:
            self._pass_on_settings()
            self._residency.update(now)
        self.wake_at = now + TICK
        answers = [answer for model in models for answer in model.changes.advance()]
        for model in models:
            if model.serve(self._more_follow, now):
                self._report_after = min(self._report_after, TICK)
            if self._more_follow:
                self.wake_at = min(self.wake_at, model.batch_window_end(now))
        self._report(now, at_once=bool(answers))  # so that an answer finds the figures up to date
        self._outbox += answers

    def _pass_on(self, epoch: m.Epoch, now: float) -> None:
        """An epoch's marker goes to the executor and back, and then on round the ring."""
        if epoch.children is None or epoch.children.running is None:
            expected = [child for model in self.models.values() for child in model.children()]
            return self.cluster.send(m.EXECUTOR, replace(epoch, children=m.Children(expected)))
        if self._adopting:
            self._adopting = False
            self._adopt(epoch, epoch.children.running, now)
        self.cluster.send(m.DETOKENIZER, replace(epoch, children=None))
        for model in self.models.values():
            model.cluster.epoch = epoch.number
        self._report_after = 0

    def _adopt(self, epoch: m.Epoch, children: list[m.Prepare | m.Spawn], now: float) -> None:
        settings = self._passed_on = changed_settings(self.cluster.settings, epoch.live_settings)
        clusters = {alias: model.cluster for alias, model in self.models.items()}
        for alias, cluster in clusters.items():
            cluster.settings = settings.of_model(alias)
        restore_models(clusters, epoch)
        adopt_workers(clusters, epoch, children, now)
        for model in self.models.values():
            model.changes.finish_switch()

    def _admit(self, requests: list[m.TokenizedRequest], now: float) -> None:
        deployments = self._deployments()
        for request in requests:
            bounded = request.pixels and not self._in_process  # `LocalRing` paces its requests
            if bounded and (error := too_many_pixels(request.pixels, deployments.values())):
                self.cluster.send(m.DETOKENIZER, m.RequestFailed.from_error(request.id, error))
            else:
                deployments[request.shared.instance].add_request(request, now)

    def _deployments(self) -> dict[int, Deployment]:
        clusters = (model.cluster for model in self.models.values())
        return {number: each for c in clusters for number, each in c.deployments.items()}

    def _pass_on_settings(self) -> None:
        """Give a live change to the models that inherit it."""
        if (settings := self.cluster.settings) is not self._passed_on:
            self._passed_on = settings
            for alias in settings.models:
                own = settings.of_model(alias).model_dump(
                    include={*LIVE_SETTINGS}, exclude_unset=True
                )
                self.models[alias].changes.inherit(own)

    def _report(self, now: float, at_once: bool) -> None:
        if not self.cluster.current:
            return
        currents = filter(None, (model.cluster.current for model in self.models.values()))
        statuses = [(slot.status, slot.pid) for each in currents for slot in each.fleet.slots]
        if at_once or statuses != self._statuses or now >= self._reported_at + self._report_after:
            self._statuses = statuses
            self._reported_at = now
            self._report_after = IDLE_REPORT
            stats = self.models[""].stats(now)
            stats.others = {alias: each.stats(now) for alias, each in self.models.items() if alias}
            live = {*LIVE_SETTINGS, "workers"}
            stats.live_settings = self.cluster.settings.model_dump(include=live, exclude_unset=True)
            self.cluster.send(m.DETOKENIZER, stats)
        self.wake_at = min(self.wake_at, self._reported_at + self._report_after)
