"""Give a model's workers its LoRA adapters, and take away those that no request needs any more."""

from minivllm.control.deployment import Cluster, Deployment
from minivllm.control.replica import Waiting
from minivllm.errors import RequestError
from minivllm.wire import messages as m

RETRIES = 2  # once every worker was lost in reading an adapter, which may itself be the cause


def load(cluster: Cluster, deployment: Deployment, wanted: m.Adapter) -> Waiting[m.Adapter]:
    """Have one worker read and check the folder, and then every other load those same files."""
    fleet = deployment.fleet
    for _ in range(RETRIES + len(fleet.slots) + 1):
        while not fleet.replicas:
            if cause := fleet.outage(cluster.now) if fleet.slots else "the model is not loaded":
                raise RequestError(f"no worker is ready: {cause}", "no_worker", status=503)
            yield
        first = next(iter(fleet.replicas.values()))
        result = yield from first.call(m.LoadAdapter(wanted), cluster.now).wait()
        if not (result.failure and result.failure.code == "worker_lost"):
            break
    if result.failure:
        raise result.failure.error()
    assert result.adapter
    adapter = fleet.adapters[result.adapter.digest] = result.adapter
    others = [each for each in fleet.replicas.values() if each is not first]
    for call in [each.call(m.LoadAdapter(adapter), cluster.now) for each in others]:
        failure = (yield from call.wait()).failure
        if failure and failure.code != "worker_lost":  # a lost worker's successor gets it
            raise failure.error()
    return adapter


def unload_unlisted(cluster: Cluster, deployment: Deployment) -> Waiting[None]:
    """Unload the adapters that the model's last `Switch` lacked, once their requests have ended."""
    fleet = deployment.fleet
    unlisted = fleet.adapters.keys() - {each.digest for each in deployment.switch.adapters}
    while unlisted and _in_use(deployment) & unlisted:
        yield
    for digest in unlisted:
        del fleet.adapters[digest]
        command = m.UnloadAdapter(digest)
        for call in [each.call(command, cluster.now) for each in fleet.replicas.values()]:
            yield from call.wait()


def _in_use(deployment: Deployment) -> set[str]:
    requests = deployment.tracker.open.values()
    return {next(iter(sequences.values())).request.adapter for sequences in requests}
