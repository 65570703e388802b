"""Everything that the scheduler's stage owns: the live settings, and each model that is loaded."""

from minivllm.control.deployment import Deployment
from minivllm.control.fleet import FleetContext
from minivllm.control.replica import Replica
from minivllm.settings import Settings
from minivllm.wire.messages import Message, Outgoing


class Cluster:
    def __init__(self, settings: Settings, detect_freezes: bool) -> None:
        self.settings = settings
        self.now = 0.0  # the time of the last flush
        self.deployments: dict[int, Deployment] = {}  # by instance: two during a swap
        self.current: Deployment | None = None  # the one that new requests get
        self.outbox: list[Outgoing] = []
        self.past_preemptions = 0  # of models that have been unloaded
        self.context = FleetContext(self.send, detect_freezes)

    def send(self, receiver: str, message: Message) -> None:
        self.outbox.append((receiver, message))

    def configure(self, settings: Settings) -> None:
        self.settings = settings
        for deployment in self.deployments.values():
            deployment.fleet.settings = settings
        for replica in self.replicas():
            replica.configure(settings)

    def replicas(self) -> list[Replica]:
        return [r for each in self.deployments.values() for r in each.fleet.replicas.values()]

    def find(self, worker: str) -> tuple[Deployment, Replica] | None:
        """Look a worker up by name. One that was killed is not found, whatever it still sends."""
        for deployment in self.deployments.values():
            if replica := deployment.fleet.replicas.get(worker):
                return deployment, replica
        return None
