"""Everything that the scheduler owns: the live settings, and each model that is loaded."""

from collections import Counter

from minivllm.control.deployment import Deployment
from minivllm.control.fleet import Site
from minivllm.control.replica import Replica
from minivllm.settings import Settings
from minivllm.wire.messages import Manifest, Message, Outgoing


class Cluster:
    def __init__(self, settings: Settings, watchful: bool) -> None:
        self.settings, self.now = settings, 0.0
        self.deployments: dict[int, Deployment] = {}  # by instance: two during a swap
        self.current: Deployment | None = None  # the one that new requests get
        self.mail: list[Outgoing] = []
        self.past_preemptions = 0  # of models that have been unloaded
        self.restarts = Counter[int]()  # by worker
        self._site = Site(self.send, Counter(), self.restarts, watchful)

    def send(self, receiver: str, message: Message) -> None:
        self.mail.append((receiver, message))

    def deploy(self, manifest: Manifest) -> Deployment:
        self.deployments[manifest.instance] = Deployment(manifest, self.settings, self._site)
        return self.deployments[manifest.instance]

    def configure(self, settings: Settings) -> None:
        self.settings = settings
        for deployment in self.deployments.values():
            deployment.configure(settings)

    def replicas(self) -> list[Replica]:
        return [r for each in self.deployments.values() for r in each.fleet.replicas.values()]

    def find(self, worker: str) -> tuple[Deployment, Replica] | None:
        """None for an incarnation that has been cut off, whatever it still has to say."""
        for deployment in self.deployments.values():
            if replica := deployment.fleet.replicas.get(worker):
                return deployment, replica
        return None
