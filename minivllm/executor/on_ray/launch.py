"""Set the `ray` launcher up. Ray reads its variables as it is imported, so they come first."""

import functools
import os
from collections.abc import Callable

from minivllm.executor.on_ray import private
from minivllm.executor.stage import Child
from minivllm.settings import MAX_WORKERS, Settings
from minivllm.utils.extras import require_extra
from minivllm.wire.messages import Spawn

VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it would die of the SIGTERM that begins a drain
}


def placing_on_ray(settings: Settings) -> Callable[[Spawn], Child]:
    """Nothing needs closing: Ray clears up after a client, however that ends."""
    require_extra("ray", "launcher = ray")
    os.environ.update(VARIABLES)
    address: Callable[[], str] = functools.partial(str, settings.ray_address)
    if settings.one_machine:
        os.environ.update(private.variables())
        # With CPUs for any number of workers, which then share the real ones.
        address = private.start(MAX_WORKERS * (settings.threads or 1))
    from minivllm.executor.on_ray.actor import Actor
    from minivllm.executor.on_ray.cluster import RayCluster

    return functools.partial(Actor, RayCluster(settings, address), settings)
