"""Which of the further models have workers, and how all models share the memory and the cores."""

from collections import Counter

from minivllm.control.deployment import Cluster
from minivllm.control.model import ModelControl
from minivllm.control.replica import Waiting
from minivllm.errors import RequestError
from minivllm.utils.logs import log

SETTLE = 1.0  # seconds after an unload, for a heartbeat to show the memory that it freed
GPU_HEADROOM = 1 << 30  # bytes, for a worker's context and a small KV pool


class Residency:
    """The main model always has workers. Another gets them when it has a request."""

    def __init__(self, models: dict[str, ModelControl]) -> None:
        self._models = models

    def update(self, now: float) -> None:
        for alias, model in self._models.items():
            if not model.idle:
                model.used_at = now
            keep_alive = model.cluster.settings.keep_alive_s
            if not (alias and model.cluster.current) or model.changes.pending:
                continue
            expired = keep_alive is not None and now - model.used_at >= keep_alive
            if model.busy and not model.loaded:
                model.changes.wake()
            elif model.loaded and model.idle and expired:
                _unload(model, "it is idle")
        self._share_cores()

    def make_room(self, cluster: Cluster, weight_bytes: int) -> Waiting[None]:
        """Unload idle models, the least recently used first, until this one fits.

        While only busy ones are in the way, wait for them, as long as a load may take.
        """
        give_up = cluster.now + cluster.settings.load_timeout_s
        others = [m for alias, m in self._models.items() if alias and m.cluster is not cluster]
        while (lack := self._lack(cluster, weight_bytes)) > 0:
            loaded = [model for model in others if model.loaded]
            if not loaded or cluster.now > give_up:
                message = f"it needs about {lack >> 20} MB more memory than is free"
                raise RequestError(message, "insufficient_memory", status=503)
            if idle := [model for model in loaded if model.idle]:
                _unload(oldest := min(idle, key=lambda model: model.used_at), "the room is needed")
                while oldest.loaded and oldest.changes.pending:
                    yield
            settled = cluster.now + SETTLE
            while cluster.now < settled:
                yield

    def _lack(self, cluster: Cluster, weight_bytes: int) -> int:
        """Return the bytes that are missing, as one of the main model's workers sees the memory."""
        if not (replicas := self._models[""].cluster.replicas()):
            return 0
        heartbeat, ready = replicas[0].heartbeat, replicas[0].ready
        if (gpu := heartbeat.gpu_memory) and cluster.settings.device != "cpu":
            return weight_bytes + GPU_HEADROOM - (gpu["total_bytes"] - gpu["used_bytes"])
        if heartbeat.spare_bytes is None:
            return 0
        # The system counts mapped weights as free, and a worker knows only of its own.
        others = (m for alias, m in self._models.items() if alias and m.cluster is not cluster)
        mapped = sum(deployment.weight_bytes for model in others for deployment in model.loaded)
        need = weight_bytes + cluster.settings.workers * ready.private_bytes
        return need + (replicas[0].min_free_mb << 20) + mapped - heartbeat.spare_bytes

    def _share_cores(self) -> None:
        """Only the workers of busy models count, so an idle one costs the others nothing."""
        busy = Counter(
            {alias: len(m.cluster.replicas()) for alias, m in self._models.items() if m.busy}
        )
        for alias, model in self._models.items():
            for deployment in model.cluster.deployments.values():
                deployment.fleet.set_rivals(busy.total() - busy[alias])


def _unload(model: ModelControl, cause: str) -> None:
    log.info("unloading a model", model=model.cluster.alias, cause=cause)
    model.changes.sleep()
