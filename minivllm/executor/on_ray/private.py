"""A Ray cluster for one server: on loopback only, behind a token, and gone when the server is.

The cluster lives under a process of its own, out of reach of the signal that begins a drain.
"""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Callable
from unittest import mock

from minivllm.errors import SettingsError
from minivllm.utils import host

OBJECT_STORE_BYTES = 80 << 20  # Ray's least; we put nothing there
MAX_TEMP_BYTES = 16  # Ray adds about 90 to make a socket's path


def variables() -> dict[str, str]:
    """Return the environment variables for the cluster and its one client alike."""
    return {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps it to loopback
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_enable_worker_prestart": "0",  # or it would start an idle process for each CPU
        "RAY_prestart_worker_first_driver": "0",
        "RAY_worker_niceness": "0",
    }


def start(cpus: int) -> Callable[[], str]:
    """Start the cluster, and return a function that waits for its address."""
    lifeline, _held_until_we_end = os.pipe()
    process = subprocess.Popen(
        [*host.python_command("minivllm.executor.on_ray.private"), str(cpus)],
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


def main(cpus: int) -> None:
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
    main(int(sys.argv[1]))
