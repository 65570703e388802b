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
from minivllm.executor.on_ray.node_actor import NodeActor
from minivllm.settings import EngineSettings, Settings, as_environment
from minivllm.utils.logs import log
from minivllm.wire import codec
from minivllm.wire import messages as m
from minivllm.wire.network import Identity
from minivllm.worker.snapshots.store import FolderStore

POLL_INTERVAL = 0.1  # seconds
SLOW_PLACING = 10  # seconds after which the wait for room is logged
KILL_TIMEOUT = 3  # seconds; a node that has not answered by then is taken for lost
Outcome = m.Spawned | m.Exited


class _KillTimeout(Exception):
    """The worker was to be killed, and Ray has not answered."""


class RayWorker:
    def __init__(self, cluster: RayCluster, settings: Settings, spawn: m.Spawn) -> None:
        self._cluster = cluster
        self._settings = settings
        self._spawn = spawn
        self._identity = Identity()
        self._store = FolderStore(settings.state_dir)
        self._store_socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.REP)
        self._placement: Placement | None = None
        self._actor: Any = None
        self._give_up_at = math.inf

    def start(self) -> Outcome:
        return self._attempt(self._start)

    def wait(self) -> m.Exited:
        outcome = self._attempt(self._next)
        assert isinstance(outcome, m.Exited)
        return outcome

    def kill(self) -> None:
        if self._give_up_at == math.inf:
            self._give_up_at = time.monotonic() + (KILL_TIMEOUT if self._actor else 0)
            if actor := self._actor:
                actor.kill.remote()

    def _attempt(self, call: Callable[[], Outcome]) -> Outcome:
        child = self._spawn.child
        try:
            outcome = call()
        except MinivllmError as error:
            outcome = m.Exited(child, str(error))
        except (ray.exceptions.ActorUnavailableError, _KillTimeout):
            if self._actor and self._placement and self._placement.node:
                self._cluster.avoid(self._placement.node)
            outcome = m.Exited(child, f"Ray lost {child}: its node does not answer")
        except Exception as error:  # whatever Ray raises, the server only loses a worker
            outcome = m.Exited(child, f"Ray lost {child}: {last_line(error)}")
        if isinstance(outcome, m.Exited):
            self._clean_up()
        return outcome

    def _start(self) -> Outcome:
        placement = self._place()
        callers = [*self._spawn.callers, self._identity.key]
        spawn = replace(self._spawn, workers=self._cluster.neighbours(placement), callers=callers)
        # Only a reserved GPU may be used, and the API's keys are none of a worker's business.
        device = "cuda" if "GPU" in placement.needs else "cpu"
        own = self._settings.model_dump(include={*EngineSettings.model_fields}, exclude_unset=True)
        variables = as_environment(EngineSettings.model_validate(own | {"device": device}))
        self._result(self._actor.start.remote(codec.encode(spawn), variables))
        if isinstance(outcome := self._next(), m.Spawned) and (address := outcome.address):
            self._identity.connect(self._store_socket, address.host, address.store, address.key)
        return outcome

    def _place(self) -> Placement:
        self._wait_until(self._cluster.gpus.done)
        self._cluster.gpus.result()
        placement = self._placement = self._cluster.reserve_placement(self._spawn.worker_id)
        needs = placement.needs
        warn_at = time.monotonic() + SLOW_PLACING
        while not self._cluster.placed(placement):
            self._check_killed()
            if time.monotonic() >= warn_at:
                warn_at = math.inf
                log.warning("waiting for room on Ray", worker=self._spawn.child, needs=needs)
        actor_class: Any = ray.remote(NodeActor).options(
            num_cpus=0,
            num_gpus=0.5 if "GPU" in needs else 0,  # the other half is for a swap
            scheduling_strategy=PlacementGroupSchedulingStrategy(placement.group),
            max_concurrency=2,  # `kill` must get past a waiting `next_event`
        )
        self._actor = actor_class.remote()
        if (theirs := self._result(self._actor.version.remote())) != self._cluster.code:
            raise MinivllmError(
                f"a Ray node has minivllm {theirs}, and the server runs {self._cluster.code}; "
                "install the same code on every node, and then restart the server"
            )
        return placement

    def _next(self) -> Outcome:
        while isinstance(event := self._result(self._actor.next_event.remote()), str):
            with contextlib.suppress(OSError):
                print(event, end="", file=sys.stderr, flush=True)
        outcome = codec.decode(event)
        assert isinstance(outcome, Outcome)
        return outcome

    def _result(self, reference: Any) -> Any:
        future = reference.future()
        self._wait_until(future.done)
        return future.result()

    def _wait_until(self, done: Callable[[], bool]) -> None:
        """Wait until `done`, and meanwhile read and write snapshot files for the worker."""
        while not done():
            self._check_killed()
            if self._store_socket.poll(int(1000 * POLL_INTERVAL)):
                self._store_socket.send(self._store.answer(self._store_socket.recv()))

    def _check_killed(self) -> None:
        if time.monotonic() >= self._give_up_at:
            raise _KillTimeout

    def _clean_up(self) -> None:
        if self._actor:  # a worker that is still there ends with it
            ray.kill(self._actor)
        self._store_socket.close(linger=0)
        if self._placement:
            self._cluster.release_placement(self._spawn.worker_id)
