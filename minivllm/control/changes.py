"""Live changes, one at a time. Each is a generator that yields while it has to wait."""

import itertools
from collections import deque
from collections.abc import Callable, Generator
from typing import Any

from minivllm.control import snapshots
from minivllm.control.cluster import Cluster
from minivllm.control.deployment import Deployment
from minivllm.control.fleet import Fleet, Slot, batch_limits
from minivllm.control.report import live_config
from minivllm.control.waiting import Waiting, outcome, until
from minivllm.errors import RequestError, SettingsError
from minivllm.settings import changed_settings
from minivllm.utils.logs import log
from minivllm.wire import messages as m

Change = Generator[None, None, dict[str, Any]]


class Changes:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._instances = cluster, itertools.count(1)
        self._heard: list[m.Message] = []  # for the change that is under way
        self._pending: deque[tuple[m.Admin | None, Change]] = deque([(None, self._start())])

    def ask(self, asked: m.Admin) -> None:
        actions: dict[str, Callable[..., Change]] = {
            "model": self._swap,
            "workers": self._resize,
            "config": self._configure,
            "save": lambda name: snapshots.save(self._cluster, name),
            "load": lambda name: snapshots.load(self._cluster, name),
        }
        self._pending.append((asked, actions[asked.action](**asked.fields)))

    def on_message(self, message: m.Message) -> None:
        if self._pending:
            self._heard.append(message)

    def advance(self) -> list[m.Message]:
        """Go as far as is possible now. Returns the answers of the changes that have ended."""
        answers: list[m.Message] = []
        while self._pending:
            asked, change = self._pending[0]
            try:
                next(change)
                break
            except StopIteration as end:
                if asked:
                    log.info("admin change", action=asked.action, asked=asked.fields)
                    answers.append(m.Answer(asked.id, end.value))
            except RequestError as error:
                answers.append(
                    m.RequestFailed.because(asked.id, error) if asked else m.Fatal(str(error))
                )
            self._pending.popleft()
            self._heard.clear()
        return answers

    @property
    def _serving(self) -> Deployment:
        assert self._cluster.current  # the frontend sends no change before the start has ended
        return self._cluster.current

    def _start(self) -> Change:
        settings = self._cluster.settings
        yield from self._switch((yield from self._load(settings.model, settings.revision)))
        return {}

    def _swap(self, model: str, revision: str | None = None) -> Change:
        old = self._serving
        try:
            new = yield from self._load(model, revision)
        except RequestError as error:
            message = f"{old.manifest.name} is still served, since the swap failed: {error}"
            raise RequestError(message, error.code, "model", error.status) from None
        yield from self._switch(new)
        yield from until(lambda: old.tracker.settled)
        yield from self._unload(old)
        return {"model": model, "previous": old.manifest.name}

    def _load(self, model: str, revision: str | None) -> Waiting[m.ModelLoaded]:
        """Bring a model up in every stage, beside the one that is served."""
        cluster, count = self._cluster, self._cluster.settings.workers
        prepared = yield from self._prepare(model, revision)
        for beside in self._machines():  # each new worker goes beside an old one
            _check_memory(beside, len(beside), prepared.weight_bytes)
        deployment = cluster.deploy(manifest := prepared.manifest)
        fleet = deployment.fleet
        if cluster.current and (limit := cluster.settings.max_model_len):
            fleet.max_model_len = min(limit, manifest.context_length)
        try:
            yield from _all_ready(fleet.grow(count))
            fleet.max_model_len = min(r.ready.max_model_len for r in fleet.replicas.values())
            cluster.send(m.DETOKENIZER, m.ModelLoaded(manifest, fleet.max_model_len))
            loaded: m.ModelLoaded = yield from self._await(m.ModelLoaded)
            if loaded.error:
                raise _load_failed(loaded.error)
        except RequestError:
            if cluster.current:
                yield from self._unload(deployment)
            else:  # the server is about to stop
                fleet.dismiss(fleet.slots)
            raise
        return loaded

    def _prepare(self, model: str, revision: str | None) -> Waiting[m.Prepared]:
        child = f"preparer.{(instance := next(self._instances))}"
        self._cluster.send(m.EXECUTOR, m.Prepare(child, instance, model, revision))
        while True:
            for message in self._heard:
                if isinstance(message, m.Prepared) and message.manifest.instance == instance:
                    return message
                if isinstance(message, m.Exited) and message.child == child and message.reason:
                    raise _load_failed(message.reason)
            yield

    def _switch(self, loaded: m.ModelLoaded) -> Waiting[None]:
        """The message comes back behind the last request for the old model."""
        self._cluster.current = self._cluster.deployments[loaded.manifest.instance]
        self._cluster.send(m.DETOKENIZER, m.Switch(loaded.manifest.name, loaded.max_model_len))
        yield from self._await(m.Switch)

    def _unload(self, deployment: Deployment) -> Waiting[None]:
        deployment.fleet.dismiss(deployment.fleet.slots)
        yield from until(lambda: not deployment.fleet.leaving)
        del self._cluster.deployments[deployment.manifest.instance]
        self._cluster.past_preemptions += deployment.lost_preemptions
        self._cluster.send(m.DETOKENIZER, m.Unload(deployment.manifest.instance))

    def _await(self, kind: type[m.Message]) -> Waiting[Any]:
        while not (found := [each for each in self._heard if isinstance(each, kind)]):
            yield
        return found[0]

    def _resize(self, count: int) -> Change:
        fleet = self._serving.fleet
        if (more := count - len(fleet.slots)) > 0:
            if self._cluster.settings.one_machine:  # else nobody knows yet where they will go
                _check_memory(fleet.slots, more, 0)
            added = fleet.grow(more)
            try:
                yield from _all_ready(added)
            except RequestError:
                yield from _dismiss(fleet, added)
                raise
        else:
            best_first = sorted(fleet.slots, key=lambda slot: (slot.status != "ready", slot.id))
            yield from _dismiss(fleet, best_first[count:])
        self._cluster.configure(changed_settings(self._cluster.settings, {"workers": count}))
        return {"count": count}

    def _configure(self, **fields: Any) -> Change:
        cluster, old = self._cluster, self._cluster.settings
        try:
            cluster.configure(changed_settings(old, fields))
        except SettingsError as error:
            raise RequestError(str(error), "invalid_value") from None
        resizes = fields.keys() & {"max_batch_size", "max_batch_tokens"}
        if resizes and (refusals := (yield from self._set_batch_limits())):
            cluster.configure(old)
            yield from self._set_batch_limits()
            raise refusals[0].error()
        return live_config(cluster)

    def _set_batch_limits(self) -> Waiting[list[m.RequestFailed]]:
        """A worker that is lost meanwhile is no obstacle: its successor starts with them."""
        cluster = self._cluster
        limits = batch_limits(cluster.settings)
        refusals = []
        for call in [replica.ask(limits, cluster.now) for replica in cluster.replicas()]:
            refusals.append((yield from outcome(call)).failure)
        return [each for each in refusals if each and each.code != "worker_lost"]

    def _machines(self) -> list[list[Slot]]:
        slots = self._cluster.current.fleet.slots if self._cluster.current else []
        return [[s for s in slots if s.node == node] for node in {slot.node for slot in slots}]


def _check_memory(beside: list[Slot], workers: int, weight_bytes: int) -> None:
    """Linux would kill a process rather than fail an allocation. A GPU's load fails cleanly."""
    for replica in [slot.replica for slot in beside if slot.replica][:1]:
        need = weight_bytes + workers * replica.ready.private_bytes + (replica.min_free_mb << 20)
        if (spare := replica.beat.spare_bytes) is not None and need > spare:
            message = (
                f"it needs about {need >> 20} MB with min_free_memory_mb, "
                f"and {spare >> 20} MB are available"
            )
            raise RequestError(message, "insufficient_memory", status=409)


def _all_ready(slots: list[Slot]) -> Waiting[None]:
    while not all(slot.replica for slot in slots):
        if failed := [slot for slot in slots if slot.failed_loads]:
            raise _load_failed(str(failed[0].error))
        yield


def _dismiss(fleet: Fleet, slots: list[Slot]) -> Waiting[None]:
    fleet.dismiss(slots)
    yield from until(lambda: not fleet.leaving)


def _load_failed(reason: str) -> RequestError:
    return RequestError(reason, "load_failed")
