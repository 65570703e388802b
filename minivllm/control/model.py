"""One of the server's models in the scheduler's stage: its workers' messages, and its steps."""

import math
from collections.abc import Iterator

from minivllm.control.changes import ChangeQueue, MakeRoom
from minivllm.control.deployment import Cluster, Deployment
from minivllm.control.report import StepMetrics, stats
from minivllm.errors import RequestError
from minivllm.wire import messages as m


class ModelControl:
    def __init__(self, cluster: Cluster, instances: Iterator[int], make_room: MakeRoom) -> None:
        self.cluster = cluster
        self.changes = ChangeQueue(cluster, instances, make_room)
        self.used_at = -math.inf  # when it last had a request or a change
        self._metrics = StepMetrics(log_batches=cluster.detect_freezes)

    @property
    def busy(self) -> bool:
        return any(each.tracker.open for each in self.cluster.deployments.values())

    @property
    def idle(self) -> bool:
        return not (self.busy or self.changes.pending)

    @property
    def loaded(self) -> list[Deployment]:
        """Return the deployments that take memory."""
        return [d for d in self.cluster.deployments.values() if d.fleet.slots or d.fleet.stopping]

    def children(self) -> list[str]:
        """Name the executor's children that this model waits for."""
        fleets = (each.fleet for each in self.cluster.deployments.values())
        return [*self.changes.preparers, *(child for fleet in fleets for child in fleet.children())]

    def on_worker_message(self, message: m.FromWorker, now: float) -> bool:
        """Return False if the worker is not one of this model's."""
        if not (found := self.cluster.find(message.worker)):
            return False
        deployment, replica = found
        match message:
            case m.ModelRunnerOutput():
                deployment.progressed_at = now
                self._metrics.record(replica.on_output(message, now), message, now)
            case m.Heartbeat():
                busy = replica.scheduler.in_flight or replica.images.encoding
                if busy and message.progress != replica.heartbeat.progress:
                    deployment.progressed_at = now
                replica.on_heartbeat(message, now)
            case m.Compiled(failure=m.RequestFailed() as failure):
                deployment.fail(message.request, failure.error())
            case m.Compiled():
                replica.scheduler.grammars.on_compiled(message)
            case m.ImageEncoded(error=cause):
                deployment.progressed_at = now
                error = RequestError(f"cannot encode an image: {cause}", "image_failed", status=500)
                for request_id in replica.images.on_encoded(message):
                    deployment.fail(request_id, error)
            case m.CallResult():
                replica.on_call_result(message, now)
            case _ if replica.disk:
                if isinstance(message, m.DiskLoaded):
                    deployment.progressed_at = now
                replica.disk.on_message(message)
        return True

    def serve(self, more_follow: bool, now: float) -> bool:
        """Send out steps and outputs. Return whether there were outputs."""
        sent = False
        for deployment in self.cluster.deployments.values():
            deployment.fleet.check_health(now)
            deployment.fail_stuck_requests(now)
            deployment.dispatch(more_follow, now)
            # In one process, nothing runs once a call returns.
            held = not self.cluster.detect_freezes and deployment.storing
            if not held and (outputs := deployment.tracker.take_outputs()):
                self.cluster.send(m.DETOKENIZER, outputs)
                sent = True
        return sent

    def batch_window_end(self, now: float) -> float:
        ends = (replica.scheduler.batch_window_end() for replica in self.cluster.replicas())
        return min((end for end in ends if now < end), default=math.inf)

    def stats(self, now: float) -> m.Stats:
        current = self.cluster.current
        return stats(self.cluster, current, self._metrics, now) if current else m.Stats(False, {})
