"""Join a Ray cluster, and reserve room on it for each worker."""

import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import ray
from ray.job_config import JobConfig

from minivllm.errors import SettingsError
from minivllm.settings import Settings


@dataclass
class Seat:
    """What is reserved for one worker's id. During a swap, the old and the new worker share it."""

    group: Any  # a placement group
    needs: dict[str, int]
    users: int = 0
    node: str | None = None


class RayCluster:
    def __init__(self, settings: Settings, address: Callable[[], str]) -> None:
        self._settings, self._cpus = settings, settings.threads or 1
        self._seats: dict[int, Seat] = {}
        self._lock = threading.Lock()
        self.gpus = ThreadPoolExecutor(1).submit(_join, address)  # while the model is prepared

    def take_seat(self, worker_id: int) -> Seat:
        with self._lock:
            if worker_id not in self._seats:
                needs = self._needs()
                self._seats[worker_id] = Seat(ray.util.placement_group([{**needs}]), needs)
            self._seats[worker_id].users += 1
            return self._seats[worker_id]

    def leave_seat(self, worker_id: int) -> None:
        with self._lock:
            self._seats[worker_id].users -= 1
            if self._seats[worker_id].users:
                return
            seat = self._seats.pop(worker_id)
        ray.util.remove_placement_group(seat.group)

    def neighbours(self, seat: Seat) -> int:
        """The workers that divide its memory, itself included."""
        with self._lock:
            beside = [each for each in self._seats.values() if each.node == seat.node]
        return 1 if "GPU" in seat.needs else len(beside)

    def _needs(self) -> dict[str, int]:
        device, gpus = self._settings.device, self.gpus.result()
        if device == "cpu" or (device == "auto" and not gpus):
            return {"CPU": self._cpus}
        if self._settings.one_machine and len(self._seats) >= gpus:  # no autoscaler will add one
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
