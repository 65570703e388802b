"""Join a Ray cluster, and reserve room on it for each worker."""

import math
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import ray
from ray.job_config import JobConfig

from minivllm.errors import SettingsError
from minivllm.executor.on_ray.keeper import installed_code
from minivllm.settings import Settings

SHUN_FOR = 300  # seconds; Ray can take minutes to give up on a node that is cut off
PICKY_FOR = 5  # seconds that a seat waits for a node that is not shunned


@dataclass
class Placement:
    """What is reserved for one worker's id. During a swap, the old and the new worker share it."""

    group: Any  # a placement group
    needs: dict[str, int]
    picky_until: float
    users: int = 0
    node: str | None = None


class RayCluster:
    def __init__(self, settings: Settings, address: Callable[[], str]) -> None:
        self._settings, self._cpus = settings, settings.threads or 1
        self.code = installed_code()  # now, since the files may change under a running server
        self._placements: dict[int, Placement] = {}
        self._shunned: dict[str, float] = {}  # nodes, each until when
        self._lock = threading.Lock()
        self.gpus = ThreadPoolExecutor(1).submit(_join, address)  # while the model is prepared

    def reserve_placement(self, worker_id: int) -> Placement:
        with self._lock:
            if worker_id not in self._placements:
                self._placements[worker_id] = self._reserve(self._needs())
            self._placements[worker_id].users += 1
            return self._placements[worker_id]

    def placed(self, placement: Placement) -> bool:
        """Waits up to a second for that."""
        if placement.group.wait(1):
            [placement.node] = ray.util.placement_group_table(placement.group)[
                "bundles_to_node_id"
            ].values()
            return True
        with self._lock:
            if time.monotonic() >= placement.picky_until:  # a shunned node may be the only one
                ray.util.remove_placement_group(placement.group)
                placement.group, placement.picky_until = (
                    ray.util.placement_group([{**placement.needs}]),
                    math.inf,
                )
        return False

    def shun(self, node: str) -> None:
        """It does not answer, yet Ray would choose it, since it has just gained a free seat."""
        with self._lock:
            self._shunned[node] = time.monotonic() + SHUN_FOR

    def release_placement(self, worker_id: int) -> None:
        with self._lock:
            self._placements[worker_id].users -= 1
            if self._placements[worker_id].users:
                return
            placement = self._placements.pop(worker_id)
        ray.util.remove_placement_group(placement.group)

    def neighbours(self, placement: Placement) -> int:
        """The workers that divide its memory, itself included."""
        with self._lock:
            beside = [each for each in self._placements.values() if each.node == placement.node]
        return 1 if "GPU" in placement.needs else len(beside)

    def _reserve(self, needs: dict[str, int]) -> Placement:
        now = time.monotonic()
        self._shunned = {node: until for node, until in self._shunned.items() if until > now}
        others = [{"ray.io/node-id": f"!in({','.join(self._shunned)})"}] if self._shunned else None
        group = ray.util.placement_group([{**needs}], bundle_label_selector=others)
        return Placement(group, needs, now + PICKY_FOR if others else math.inf)

    def _needs(self) -> dict[str, int]:
        device, gpus = self._settings.device, self.gpus.result()
        if device == "cpu" or (device == "auto" and not gpus):
            return {"CPU": self._cpus}
        if (
            self._settings.one_machine and len(self._placements) >= gpus
        ):  # no autoscaler will add one
            raise SettingsError(f"on Ray each worker needs its own GPU, and it finds {gpus} here")
        return {"CPU": self._cpus, "GPU": 1}


def _join(find: Callable[[], str]) -> int:
    """Returns how many GPUs the cluster has."""
    address = find()
    try:
        if address != "auto":  # Ray would try for minutes
            name, _, port = address.rpartition(":")
            socket.create_connection((name.strip("[]"), int(port)), timeout=10).close()
        job = JobConfig(_client_job=True)  # or our working folder would be on the actors' path
        ray.init(address, job_config=job, log_to_driver=False, logging_level="error")
    except Exception as error:
        raise SettingsError(
            f"cannot join the Ray cluster at {address}: {last_line(error)}. "
            "This machine must be one of its nodes (`ray start`)"
        ) from None
    return int(ray.cluster_resources().get("GPU", 0))


def last_line(error: BaseException) -> str:
    """Ray's errors quote whole tracebacks."""
    return str(error).strip().rpartition("\n")[2].rstrip(".") or type(error).__name__
