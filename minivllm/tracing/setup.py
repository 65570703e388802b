"""Decide from OpenTelemetry's own variables whether to trace, before importing any of it."""

import os
from typing import TYPE_CHECKING

from minivllm.errors import SettingsError
from minivllm.utils.host import require_extra
from minivllm.utils.logs import log
from minivllm.wire.messages import FRONTEND, SCHEDULER, TOKENIZER

if TYPE_CHECKING:
    from minivllm.tracing.spans import Spans

TRACED_STAGES = (FRONTEND, TOKENIZER, SCHEDULER)


def start_tracing(stage: str) -> "Spans | None":
    """Start exporting if asked to. OTEL_ variables are often cluster-wide, so faults only warn."""
    if stage not in TRACED_STAGES or not (names := exporter_names()):
        return None
    try:
        require_extra("otel", "tracing")
        from minivllm.tracing.spans import Spans

        return Spans(stage, names)
    except (SettingsError, ValueError) as error:
        if stage == FRONTEND:
            log.warning("OTEL_ variables are set, but no traces are sent", cause=str(error))
        return None


def exporter_names() -> list[str]:
    """Return the exporters to use, as the SDK's entry points name them."""
    if _variable("OTEL_SDK_DISABLED") == "true":
        return []
    endpoint = _variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
    protocol = _variable("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
    protocol = protocol or ("grpc" if endpoint.rstrip("/").endswith(":4317") else "http/protobuf")
    otlp = {"grpc": "otlp_proto_grpc", "http/protobuf": "otlp_proto_http"}.get(protocol, protocol)
    names = _variable("OTEL_TRACES_EXPORTER").replace(",", " ").split() or ["otlp"] * bool(endpoint)
    return [otlp if name == "otlp" else name for name in names if name != "none"]


def _variable(*names: str) -> str:
    return next(filter(None, (os.environ.get(name, "").strip().lower() for name in names)), "")
