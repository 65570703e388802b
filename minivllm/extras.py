"""The optional dependencies."""

import importlib.util

from minivllm.errors import SettingsError

MODULES = {
    "grpc": ("grpc", "grpc_health", "grpc_reflection", "grpc_tools"),
    "otel": ("opentelemetry", "opentelemetry.sdk"),  # a parent first, or the search raises
    "plot": ("matplotlib",),
    "ray": ("ray",),
}


def require_extra(extra: str, setting: str) -> None:
    if not all(map(importlib.util.find_spec, MODULES[extra])):
        raise SettingsError(f"{setting} needs more packages: pip install 'minivllm[{extra}]'")
