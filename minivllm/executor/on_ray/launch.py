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
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it would exit on the SIGTERM that begins a drain
}


def ray_launcher(settings: Settings) -> Callable[[Spawn], Child]:
    """Return a factory of workers. It needs no closing: Ray cleans up after any client."""
    require_extra("ray", "launcher = ray")
    os.environ.update(VARIABLES)
    address: Callable[[], str] = functools.partial(str, settings.ray_address)
    if settings.one_machine:
        os.environ.update(private.variables())
        # With CPUs for any number of workers, which then share the real ones.
        address = private.start(MAX_WORKERS * (settings.threads or 1))
    from minivllm.executor.on_ray.cluster import RayCluster
    from minivllm.executor.on_ray.ray_worker import RayWorker

    return functools.partial(RayWorker, RayCluster(settings, address), settings)
