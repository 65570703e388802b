"""Live changes, one at a time. Each is a generator that yields while it has to wait."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from minivllm.control import adapters, snapshots
from minivllm.control.deployment import Cluster, Deployment
from minivllm.control.fleet import Fleet, WorkerSlot
from minivllm.control.replica import Waiting
from minivllm.control.report import live_config
from minivllm.errors import RequestError, SettingsError
from minivllm.settings import changed_settings
from minivllm.utils.logs import log
from minivllm.wire import messages as m

Change = Waiting[dict[str, Any]]  # returns the content of its answer
MakeRoom = Callable[[Cluster, int], Waiting[None]]  # for a model with this many bytes of weights
KEPT_ANSWERS = 256  # for changes that are asked for again, as their answers were lost with a stage


class ChangeQueue:
    def __init__(self, cluster: Cluster, instances: Iterator[int], make_room: MakeRoom) -> None:
        self._cluster = cluster
        self._instances = instances
        self._make_room = make_room
        self._received: list[m.Message] = []  # for the change that is under way
        self.pending: deque[tuple[m.Admin | None, Waiting[Any]]] = deque()
        self.preparers: list[str] = []  # the one that is running, if any
        self._answers: deque[m.Answer | m.RequestFailed] = deque(maxlen=KEPT_ANSWERS)
        if not cluster.alias:
            self.pending.append((None, self._open()))

    def submit(self, request: m.Admin) -> None:
        if answers := [each for each in self._answers if each.id == request.id]:
            return self._cluster.send(m.DETOKENIZER, answers[0])
        if any(each and each.id == request.id for each, _ in self.pending):
            return
        actions: dict[str, Callable[..., Change]] = {
            "open": self._open,
            "model": self._swap,
            "workers": self._resize,
            "config": self._configure,
            "load-adapter": self._set_adapter,
            "unload-adapter": self._set_adapter,
            "save": lambda name: snapshots.save(self._cluster, name),
            "load": lambda name: snapshots.load(self._cluster, name),
        }
        self.pending.append((request, actions[request.action](**request.fields)))

    def wake(self) -> None:
        """Give workers again to a model that was put to `sleep`."""
        self.pending.append((None, self._wake()))

    def sleep(self) -> None:
        """Stop the workers. The other stages keep the model, so that a request can still come."""
        self.pending.append((None, self._sleep()))

    def finish_switch(self) -> None:
        """Unload what a lost scheduler kept only for open requests, once those have ended."""
        if self._cluster.current:
            self.pending.appendleft((None, self._switch(self._cluster.current)))

    def inherit(self, live: dict[str, Any]) -> None:
        self.pending.append((None, self._configure(**live)))

    def on_message(self, message: m.Message) -> None:
        if self.pending:
            self._received.append(message)

    def advance(self) -> list[m.Outgoing]:
        """Run the changes until one has to wait. Return the answers of those that have ended."""
        answers: list[m.Outgoing] = []
        while self.pending:
            request, change = self.pending[0]
            try:
                next(change)
                break
            except StopIteration as end:
                if request:
                    log.info("admin change", action=request.action, asked=request.fields)
                    answers.append(self._answer(m.Answer(request.id, end.value)))
            except RequestError as error:
                if request:
                    answers.append(self._answer(m.RequestFailed.from_error(request.id, error)))
                elif self._cluster.alias:
                    log.error("a change failed", model=self._cluster.alias, cause=str(error))
                else:
                    answers.append((m.FRONTEND, m.Fatal(str(error))))
            self.pending.popleft()
            self._received.clear()
        return answers

    def _answer(self, answer: m.Answer | m.RequestFailed) -> m.Outgoing:
        self._answers.append(answer)
        return m.DETOKENIZER, answer

    @property
    def _serving(self) -> Deployment:
        assert self._cluster.current  # the frontend sends no change before the start has ended
        return self._cluster.current

    def _open(self) -> Change:
        cluster = self._cluster
        try:
            if not cluster.current:
                yield from self._switch_to(cluster.settings.model, cluster.settings.revision)
        except RequestError as error:
            raise (self._cannot_load(error) if cluster.alias else error) from None
        if not self._serving.fleet.slots:
            yield from self._wake()
        return {}

    def _sleep(self) -> Waiting[None]:
        if not self._serving.tracker.open:  # one may have come since this was asked for
            yield from _stop_workers(self._serving.fleet, self._serving.fleet.slots)

    def _wake(self) -> Waiting[None]:
        deployment, cluster = self._serving, self._cluster
        fleet = deployment.fleet
        if fleet.slots:
            return

        def load() -> Waiting[None]:
            yield from self._make_room(cluster, deployment.weight_bytes)
            yield from _wait_until_ready(fleet.add_workers(cluster.settings.workers))

        try:
            for _ in load():
                deployment.progressed_at = cluster.now  # so that its requests do not time out
                yield
        except RequestError as error:
            for request_id in list(deployment.tracker.open):
                deployment.fail(request_id, self._cannot_load(error))
            yield from _stop_workers(fleet, fleet.slots)

    def _cannot_load(self, error: RequestError) -> RequestError:
        message = f"the model {self._cluster.alias} cannot be loaded: {error}"
        return RequestError(message, error.code, "model", max(500, error.status))

    def _swap(self, model: str, revision: str | None = None) -> Change:
        old = self._serving
        try:
            yield from self._switch_to(model, revision)
        except RequestError as error:
            message = f"{old.manifest.name} is still served, since the swap failed: {error}"
            raise RequestError(message, error.code, "model", error.status) from None
        with contextlib.suppress(RequestError):  # the swap stands, and a lost worker is replaced
            yield from self._grow_pools(self._serving)
        return {"model": model, "previous": old.manifest.name}

    def _grow_pools(self, deployment: Deployment) -> Waiting[None]:
        """On a GPU, a new model's pool had only the memory that the old model left."""
        fleet = deployment.fleet
        if not fleet.resize_pools(self._cluster.now):
            return
        yield from _wait_until_ready(fleet.slots)
        length = min(slot.replica.ready.max_model_len for slot in fleet.slots if slot.replica)
        if length > deployment.switch.max_model_len:
            fleet.max_model_len = length
            longer = m.ModelLoaded(deployment.manifest, length, alias=self._cluster.alias)
            if not (yield from self._send_round_ring(longer)).error:
                deployment.switch = replace(deployment.switch, max_model_len=length)
                yield from self._switch(deployment)

    def _switch_to(self, model: str, revision: str | None) -> Waiting[None]:
        """Bring a model up in every stage, beside the one that is served, and then switch to it."""
        cluster = self._cluster
        prepared = yield from self._prepare(model, revision)
        slots = cluster.current.fleet.slots if cluster.current else []
        for node in {slot.node for slot in slots}:  # each new worker goes beside an old one
            neighbours = [slot for slot in slots if slot.node == node]
            _check_memory(neighbours, len(neighbours), prepared.weight_bytes)
        if cluster.alias:
            yield from self._make_room(cluster, prepared.weight_bytes)
        manifest = prepared.manifest
        deployment = Deployment(manifest, cluster, prepared.weight_bytes)
        cluster.deployments[manifest.instance] = deployment
        fleet = deployment.fleet
        if cluster.current and (limit := cluster.settings.max_model_len):
            fleet.max_model_len = min(limit, manifest.context_length)
        try:
            yield from _wait_until_ready(fleet.add_workers(cluster.settings.workers))
            fleet.max_model_len = min(r.ready.max_model_len for r in fleet.replicas.values())
            offered = []
            for adapter in self._wanted_adapters():
                offered.append((yield from adapters.load(cluster, deployment, adapter)))
            asked = m.ModelLoaded(manifest, fleet.max_model_len, alias=cluster.alias)
            loaded = yield from self._send_round_ring(asked)
            if loaded.error:
                raise RequestError(loaded.error, "load_failed")
        except RequestError:
            if cluster.current or cluster.alias:
                yield from self._unload(deployment)
            else:  # the server is about to stop
                fleet.remove_workers(fleet.slots)
            raise
        cluster.current = deployment
        facts = (manifest.name, loaded.max_model_len, loaded.info, cluster.alias, offered)
        deployment.switch = m.Switch(*facts, manifest.instance, prepared.weight_bytes)
        yield from self._switch(deployment)

    def _switch(self, deployment: Deployment) -> Waiting[None]:
        """Its `Switch` comes back when no request needs an older model or adapter. Unload those."""
        yield from self._send_round_ring(deployment.switch)
        for old in [each for each in self._cluster.deployments.values() if each is not deployment]:
            while not old.tracker.drained:
                yield
            yield from self._unload(old)
        yield from adapters.unload_unlisted(self._cluster, deployment)

    def _wanted_adapters(self) -> list[m.Adapter]:
        if self._cluster.current:
            return self._cluster.current.switch.adapters
        named = self._cluster.settings.adapters.items()
        return [m.Adapter(name, str(folder)) for name, folder in named]

    def _set_adapter(self, name: str, path: str | None = None) -> Change:
        """Load, replace or unload an adapter. Open requests end with the one that they began on."""
        if path or not self._cluster.current:
            yield from self._open()
        cluster, deployment = self._cluster, self._serving
        offered = [each for each in deployment.switch.adapters if each.name.lower() != name.lower()]
        try:
            if path:
                offered.append(
                    (yield from adapters.load(cluster, deployment, m.Adapter(name, path)))
                )
        except RequestError:
            yield from adapters.unload_unlisted(cluster, deployment)
            raise
        deployment.switch = replace(deployment.switch, adapters=offered)
        yield from self._switch(deployment)
        return {"adapters": [each.name for each in offered]}

    def _prepare(self, model: str, revision: str | None) -> Waiting[m.Prepared]:
        child = f"preparer.{(instance := next(self._instances))}"
        self._cluster.send(
            m.EXECUTOR, m.Prepare(child, instance, model, revision, self._cluster.alias)
        )
        self.preparers = [child]
        try:
            while True:
                for message in self._received:
                    if isinstance(message, m.Prepared) and message.manifest.instance == instance:
                        return message
                    if isinstance(message, m.Exited) and message.child == child and message.reason:
                        if message.with_executor:
                            return (yield from self._prepare(model, revision))
                        raise RequestError(message.reason, "load_failed")
                yield
        finally:
            self.preparers = []

    def _unload(self, deployment: Deployment) -> Waiting[None]:
        yield from _stop_workers(deployment.fleet, deployment.fleet.slots)
        del self._cluster.deployments[deployment.manifest.instance]
        self._cluster.send(m.DETOKENIZER, m.Unload(deployment.manifest.instance))

    def _send_round_ring(self, message: m.ModelLoaded | m.Switch) -> Waiting[Any]:
        """Send a message through every stage, again in each new epoch, and return it from there."""
        self._received.clear()
        sent_in = None
        while not (found := [each for each in self._received if _is_echo(each, message)]):
            if sent_in != self._cluster.epoch:
                sent_in = self._cluster.epoch
                self._cluster.send(m.DETOKENIZER, message)
            yield
        return found[0]

    def _resize(self, count: int) -> Change:
        fleet = self._serving.fleet
        if (more := count - len(fleet.slots)) > 0:
            if self._cluster.settings.one_machine:  # else nobody knows yet where they will go
                _check_memory(fleet.slots, more, 0)
            added = fleet.add_workers(more)
            try:
                yield from _wait_until_ready(added)
            except RequestError:
                yield from _stop_workers(fleet, added)
                raise
        else:
            best_first = sorted(fleet.slots, key=lambda slot: (slot.status != "ready", slot.id))
            yield from _stop_workers(fleet, best_first[count:])
        self._cluster.configure(changed_settings(self._cluster.settings, {"workers": count}))
        return {"count": count}

    def _configure(self, **fields: Any) -> Change:
        old = self._cluster.settings
        try:
            self._cluster.configure(changed_settings(old, fields))
        except SettingsError as error:
            raise RequestError(str(error), "invalid_value") from None
        resizes = fields.keys() & {"max_batch_size", "max_batch_tokens"}
        if resizes and (failures := (yield from self._set_batch_limits())):
            self._cluster.configure(old)
            yield from self._set_batch_limits()
            raise failures[0].error()
        return live_config(self._cluster)

    def _set_batch_limits(self) -> Waiting[list[m.RequestFailed]]:
        """Return the workers' failures. A lost worker is none: its successor gets the limits."""
        cluster = self._cluster
        failures = []
        for call in [each.call(cluster.batch_limits, cluster.now) for each in cluster.replicas()]:
            failures.append((yield from call.wait()).failure)
        return [each for each in failures if each and each.code != "worker_lost"]


def _is_echo(received: m.Message, sent: m.ModelLoaded | m.Switch) -> bool:
    if isinstance(sent, m.ModelLoaded) and isinstance(received, m.ModelLoaded):
        return received.manifest.instance == sent.manifest.instance
    return received == sent


def _check_memory(neighbours: list[WorkerSlot], workers: int, weight_bytes: int) -> None:
    """Refuse workers that the host lacks memory for: Linux would kill, where a GPU just fails."""
    replica = next((slot.replica for slot in neighbours if slot.replica), None)
    if replica and replica.ready.pool_on_host:
        need = weight_bytes + workers * replica.ready.private_bytes + (replica.min_free_mb << 20)
        if need > (spare := replica.heartbeat.spare_bytes or 0):
            message = (
                f"it needs about {need >> 20} MB with min_free_memory_mb, "
                f"and {spare >> 20} MB are available"
            )
            raise RequestError(message, "insufficient_memory", status=409)


def _wait_until_ready(slots: list[WorkerSlot]) -> Waiting[None]:
    while not all(slot.replica for slot in slots):
        if failed := [slot for slot in slots if slot.failed_loads]:
            raise RequestError(str(failed[0].last_error), "load_failed")
        yield


def _stop_workers(fleet: Fleet, slots: list[WorkerSlot]) -> Waiting[None]:
    fleet.remove_workers(slots)
    while fleet.stopping:
        yield
