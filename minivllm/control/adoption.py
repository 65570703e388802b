"""Give a restarted scheduler its predecessor's models, and the workers that have outlived that."""

from collections.abc import Mapping

from minivllm.control.deployment import Cluster, Deployment
from minivllm.wire import messages as m


def restore_models(clusters: Mapping[str, Cluster], epoch: m.Epoch) -> None:
    """Make a deployment, with no worker yet, for each model that is served or still in use."""
    manifests = {each.manifest.instance: each.manifest for each in epoch.models}
    for switch in epoch.switches:
        cluster, instance = clusters[switch.alias], switch.instance
        if instance not in cluster.deployments:
            new = Deployment(manifests[instance], cluster, switch.weight_bytes)
            cluster.deployments[instance] = new
        cluster.current = deployment = cluster.deployments[instance]
        deployment.switch = switch
        deployment.fleet.max_model_len = switch.max_model_len
        deployment.fleet.adapters |= {each.digest: each for each in switch.adapters}


def adopt_workers(
    clusters: Mapping[str, Cluster], epoch: m.Epoch, children: list[m.Prepare | m.Spawn], now: float
) -> None:
    """Take the workers that are wanted, kill the other children, and start those that lack."""
    for child in children:
        cluster = clusters[child.alias]
        if isinstance(child, m.Spawn):
            deployment = cluster.deployments.get(child.manifest.instance)
            if deployment and deployment.fleet.adopt(child, now):
                continue
        cluster.send(m.EXECUTOR, m.Kill(child.child))
    for alias, cluster in clusters.items():
        in_use = not alias or sum(each.alias == alias for each in epoch.switches) > 1
        for deployment in cluster.deployments.values():
            if deployment.fleet.slots or in_use:  # else they come with its next request
                deployment.fleet.add_workers(cluster.settings.workers - len(deployment.fleet.slots))
