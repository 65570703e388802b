"""Set the `ray` launcher up. Ray reads its variables as it is imported, so they come first.

A private cluster is for one server: on loopback only, behind a token, and gone when the server is.
That cluster lives under a process of its own, out of reach of the signal that begins a drain.
"""

import contextlib
import functools
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Callable
from unittest import mock

from minivllm.errors import SettingsError
from minivllm.executor.stage import Child
from minivllm.settings import MAX_WORKERS, Settings
from minivllm.utils import host
from minivllm.wire.messages import Spawn

OBJECT_STORE_BYTES = 80 << 20  # Ray's least; we put nothing there
MAX_TEMP_BYTES = 16  # Ray adds about 90 to make a socket's path
VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it would exit on the SIGTERM that begins a drain
}
PRIVATE_VARIABLES = {  # for a private cluster and its one client alike
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps it to loopback
    "RAY_AUTH_MODE": "token",
    "RAY_enable_worker_prestart": "0",  # or it would start an idle process for each CPU
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",
}


def ray_launcher(settings: Settings) -> Callable[[Spawn], Child]:
    """Return a factory of workers. It needs no closing: Ray cleans up after any client."""
    host.require_extra("ray", "launcher = ray")
    os.environ.update(VARIABLES)
    address: Callable[[], str] = functools.partial(str, settings.ray_address)
    if settings.one_machine:
        os.environ.update(PRIVATE_VARIABLES, RAY_AUTH_TOKEN=secrets.token_hex(32))
        # With CPUs for any number of workers, which then share the real ones.
        address = _start_private(MAX_WORKERS * (settings.threads or 1))
    from minivllm.executor.on_ray.cluster import RayCluster
    from minivllm.executor.on_ray.ray_worker import RayWorker

    return functools.partial(RayWorker, RayCluster(settings, address), settings)


def _start_private(cpus: int) -> Callable[[], str]:
    """Start a private cluster, and return a function that waits for its address."""
    lifeline, _held_until_we_end = os.pipe()
    process = subprocess.Popen(
        [*host.python_command("minivllm.executor.on_ray.launch"), str(cpus)],
        stdin=lifeline,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    os.close(lifeline)

    def address() -> str:
        assert process.stdout
        if not (line := process.stdout.readline()):
            raise SettingsError("the private Ray cluster did not start; the log above says why")
        return str(line.decode().strip())

    return address


def _run_private(cpus: int) -> None:
    answer = os.dup(1)
    os.dup2(2, 1)
    import ray
    from ray._private.node import Node

    short = len(os.fsencode(tempfile.gettempdir())) <= MAX_TEMP_BYTES
    with (
        tempfile.TemporaryDirectory("", "ray-", None if short else "/tmp", True) as folder,
        # Ray starts this even with no dashboard. It has no use here, and it asks the cloud's
        # metadata service where it runs even with usage reporting off.
        mock.patch.object(Node, "start_api_server"),
    ):
        try:
            cluster = ray.init(
                "local",
                num_cpus=cpus,
                object_store_memory=OBJECT_STORE_BYTES,
                include_dashboard=False,
                log_to_driver=False,
                logging_level="error",
                _temp_dir=folder,
            )
            with contextlib.suppress(BrokenPipeError):
                os.write(answer, f"{cluster.address_info['gcs_address']}\n".encode())
            sys.stdin.read()  # the pipe closes when the executor ends, however it ends
        finally:
            ray.shutdown()


if __name__ == "__main__":
    _run_private(int(sys.argv[1]))
