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
from minivllm.executor.on_ray.node_actor import installed_code
from minivllm.settings import Settings

AVOID_FOR = 300  # seconds; Ray can take minutes to give up on a node that is cut off
ANY_NODE_AFTER = 5  # seconds that a placement waits for a node that is not avoided


@dataclass
class Placement:
    """What is reserved for one worker's id. During a swap, the old and the new worker share it."""

    group: Any  # a placement group
    needs: dict[str, int]
    any_node_at: float
    users: int = 0
    node: str | None = None


class RayCluster:
    def __init__(self, settings: Settings, address: Callable[[], str]) -> None:
        self._settings = settings
        self.code = installed_code()  # now, since the files may change under a running server
        self._placements: dict[int, Placement] = {}
        self._avoided: dict[str, float] = {}  # by node: until when
        self._lock = threading.Lock()
        self.gpus = ThreadPoolExecutor(1).submit(_join, address)  # while the model is prepared

    def reserve_placement(self, worker_id: int) -> Placement:
        with self._lock:
            if worker_id not in self._placements:
                self._placements[worker_id] = self._reserve(self._needs())
            self._placements[worker_id].users += 1
            return self._placements[worker_id]

    def placed(self, placement: Placement) -> bool:
        """Wait up to a second for Ray to give the placement a node."""
        if placement.group.wait(1):
            table = ray.util.placement_group_table(placement.group)
            [placement.node] = table["bundles_to_node_id"].values()
            return True
        with self._lock:
            if time.monotonic() >= placement.any_node_at:  # an avoided node may be the only one
                ray.util.remove_placement_group(placement.group)
                placement.group = ray.util.placement_group([{**placement.needs}])
                placement.any_node_at = math.inf
        return False

    def avoid(self, node: str) -> None:
        """Avoid a silent node, which Ray would choose since it has just gained free room."""
        with self._lock:
            self._avoided[node] = time.monotonic() + AVOID_FOR

    def release_placement(self, worker_id: int) -> None:
        with self._lock:
            self._placements[worker_id].users -= 1
            if self._placements[worker_id].users:
                return
            placement = self._placements.pop(worker_id)
        ray.util.remove_placement_group(placement.group)

    def neighbours(self, placement: Placement) -> int:
        """Count the workers that share a placement's memory, its own included."""
        with self._lock:
            beside = [each for each in self._placements.values() if each.node == placement.node]
        return 1 if "GPU" in placement.needs else len(beside)

    def _reserve(self, needs: dict[str, int]) -> Placement:
        now = time.monotonic()
        self._avoided = {node: until for node, until in self._avoided.items() if until > now}
        others = [{"ray.io/node-id": f"!in({','.join(self._avoided)})"}] if self._avoided else None
        group = ray.util.placement_group([{**needs}], bundle_label_selector=others)
        return Placement(group, needs, now + ANY_NODE_AFTER if others else math.inf)

    def _needs(self) -> dict[str, int]:
        needs = {"CPU": self._settings.threads or 1}
        gpus = self.gpus.result()
        if self._settings.device == "cpu" or (self._settings.device == "auto" and not gpus):
            return needs
        if self._settings.one_machine and len(self._placements) >= gpus:  # it has no autoscaler
            raise SettingsError(f"on Ray each worker needs its own GPU, and it finds {gpus} here")
        return needs | {"GPU": 1}


def _join(find: Callable[[], str]) -> int:
    """Join the cluster, and return how many GPUs it has."""
    address = find()
    try:
        if address != "auto":  # Ray would try for minutes
            name, _, port = address.rpartition(":")
            socket.create_connection((name.strip("[]"), int(port)), timeout=10).close()
        config = JobConfig(_client_job=True)  # or our working folder would be on the actors' path
        ray.init(address, job_config=config, log_to_driver=False, logging_level="error")
    except Exception as error:
        raise SettingsError(
            f"cannot join the Ray cluster at {address}: {last_line(error)}. "
            "This machine must be one of its nodes (`ray start`)"
        ) from None
    return int(ray.cluster_resources().get("GPU", 0))


def last_line(error: BaseException) -> str:
    """Return an error's last line, since Ray's errors quote whole tracebacks."""
    return str(error).strip().rpartition("\n")[2].rstrip(".") or type(error).__name__
