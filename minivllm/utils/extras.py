"""The optional dependencies."""

import importlib.util
import shlex
import sys

from minivllm.errors import SettingsError

MODULES = {
    "grpc": ("grpc", "grpc_health", "grpc_reflection", "grpc_tools"),
    "otel": ("opentelemetry", "opentelemetry.sdk"),  # a parent first, or the search raises
    "plot": ("matplotlib",),
    "ray": ("ray",),
}


def require_extra(extra: str, setting: str) -> None:
    if not all(map(importlib.util.find_spec, MODULES[extra])):
        # Only this environment's pip has minivllm already; another would look for it on an index.
        command = f"{shlex.quote(sys.executable)} -m pip install 'minivllm[{extra}]'"
        raise SettingsError(f"{setting} needs more packages: {command}")
