"""One worker on Ray, as the executor sees it: the same three calls as for a child process."""

import contextlib
import math
import sys
import time
from collections.abc import Callable
from typing import Any

import ray
import zmq
from msgspec.structs import replace
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from minivllm.errors import MinivllmError
from minivllm.executor.on_ray.cluster import Placement, RayCluster, last_line
from minivllm.executor.on_ray.keeper import Keeper
from minivllm.settings import EngineSettings, Settings, as_environment
from minivllm.utils.logs import log
from minivllm.wire import codec
from minivllm.wire import messages as m
from minivllm.wire.network import Identity
from minivllm.worker.snapshots.store import FolderStore

LOOK_INTERVAL = 0.1  # seconds
SLOW_PLACING = 10  # seconds after which the wait for room is logged
KILL_PATIENCE = 3  # seconds; a node that has not answered by then is taken for lost


class _GivenUp(Exception):
    """It was to be killed, and Ray has not answered."""


class Actor:
    def __init__(self, cluster: RayCluster, settings: Settings, order: m.Spawn) -> None:
        self._cluster, self._settings, self._order = cluster, settings, order
        self._identity, self._store = Identity(), FolderStore(settings.state_dir)
        self._store_socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.REP)
        self._placement: Placement | None = None
        self._keeper: Any = None
        self._give_up_at = math.inf

    def start(self) -> m.Spawned | m.Exited:
        return self._attempt(self._start)

    def wait(self) -> m.Exited:
        outcome = self._attempt(self._next)
        assert isinstance(outcome, m.Exited)
        return outcome

    def kill(self) -> None:
        if self._give_up_at == math.inf:
            self._give_up_at = time.monotonic() + (KILL_PATIENCE if self._keeper else 0)
            if keeper := self._keeper:
                keeper.kill.remote()

    def _attempt(self, part: Callable[[], m.Spawned | m.Exited]) -> m.Spawned | m.Exited:
        child = self._order.child
        try:
            outcome = part()
        except MinivllmError as error:
            outcome = m.Exited(child, str(error))
        except (ray.exceptions.ActorUnavailableError, _GivenUp):
            if self._keeper and self._placement and self._placement.node:
                self._cluster.shun(self._placement.node)
            outcome = m.Exited(child, f"Ray lost {child}: its node does not answer")
        except Exception as error:  # whatever Ray raises, the server only loses a worker
            outcome = m.Exited(child, f"Ray lost {child}: {last_line(error)}")
        if isinstance(outcome, m.Exited):
            self._clear_up()
        return outcome

    def _start(self) -> m.Spawned | m.Exited:
        placement, order = self._place(), self._order
        callers = [*order.callers, self._identity.key]
        order = replace(order, workers=self._cluster.neighbours(placement), callers=callers)
        # Only a reserved GPU may be used, and the API's keys are none of a worker's business.
        device = "cuda" if "GPU" in placement.needs else "cpu"
        own = self._settings.model_dump(include={*EngineSettings.model_fields}, exclude_unset=True)
        variables = as_environment(EngineSettings.model_validate(own | {"device": device}))
        self._result(self._keeper.start.remote(codec.encode(order), variables))
        if isinstance(outcome := self._next(), m.Spawned) and (address := outcome.address):
            self._identity.connect(self._store_socket, address.host, address.store, address.key)
        return outcome

    def _place(self) -> Placement:
        self._until(self._cluster.gpus.done)
        self._cluster.gpus.result()
        placement = self._placement = self._cluster.reserve_placement(self._order.worker_id)
        warn_at = time.monotonic() + SLOW_PLACING
        while not self._cluster.placed(placement):
            self._check_wanted()
            if time.monotonic() >= warn_at:
                warn_at = math.inf
                log.warning(
                    "waiting for room on Ray", worker=self._order.child, needs=placement.needs
                )
        actor: Any = ray.remote(Keeper).options(
            num_cpus=0,
            num_gpus=0.5 if "GPU" in placement.needs else 0,  # the other half is for a swap
            scheduling_strategy=PlacementGroupSchedulingStrategy(placement.group),
            max_concurrency=2,  # `kill` must pass `news`
        )
        self._keeper = actor.remote()
        if (theirs := self._result(self._keeper.version.remote())) != self._cluster.code:
            raise MinivllmError(
                f"a Ray node has minivllm {theirs}, and the server runs {self._cluster.code}; "
                "install the same code on every node, and then restart the server"
            )
        return placement

    def _next(self) -> m.Spawned | m.Exited:
        while isinstance(news := self._result(self._keeper.news.remote()), str):
            with contextlib.suppress(OSError):
                print(news, end="", file=sys.stderr, flush=True)
        outcome = codec.decode(news)
        assert isinstance(outcome, m.Spawned | m.Exited)
        return outcome

    def _result(self, reference: Any) -> Any:
        future = reference.future()
        self._until(future.done)
        return future.result()

    def _until(self, done: Callable[[], bool]) -> None:
        """Meanwhile, this thread does the worker's snapshot files for it."""
        while not done():
            self._check_wanted()
            if self._store_socket.poll(int(1000 * LOOK_INTERVAL)):
                self._store_socket.send(self._store.answer(self._store_socket.recv()))

    def _check_wanted(self) -> None:
        if time.monotonic() >= self._give_up_at:
            raise _GivenUp

    def _clear_up(self) -> None:
        if self._keeper:  # a worker that is still there ends with it
            ray.kill(self._keeper)
        self._store_socket.close(linger=0)
        if self._placement:
            self._cluster.release_placement(self._order.worker_id)
