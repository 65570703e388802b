"""Send one process's spans through OpenTelemetry's SDK."""

import os
import threading
from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import Any

from opentelemetry import propagate, trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from minivllm import __version__
from minivllm.errors import SettingsError
from minivllm.tracing.tracer import RequestTimeline

FLUSH_TIMEOUT = 0.9  # seconds that an exit waits for the collector
_W3C = TraceContextTextMapPropagator()  # on our own wire, whatever the clients use


class Spans:
    def __init__(self, stage: str, exporters: list[str]) -> None:
        resource = Resource.create({"minivllm.stage": stage, "process.pid": os.getpid()})
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "minivllm"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        known = entry_points(group="opentelemetry_traces_exporter")
        for name in exporters:
            if name not in known.names:
                raise SettingsError(f"no exporter for {name!r} is installed")
            self._provider.add_span_processor(BatchSpanProcessor(known[name].load()()))
        self._tracer = self._provider.get_tracer("minivllm", __version__)

    def begin_request(self, name: str, headers: Mapping[str, str]) -> tuple[trace.Span, str]:
        """Return the root span, and its context for the other processes if it is sampled."""
        span = self._tracer.start_span(name, propagate.extract(headers), trace.SpanKind.SERVER)
        carrier: dict[str, str] = {}
        if span.get_span_context().trace_flags.sampled:
            _W3C.inject(carrier, trace.set_span_in_context(span))
        return span, carrier.get("traceparent", "")

    def end_request(self, span: trace.Span, attributes: dict[str, Any], fault: str | None) -> None:
        span.set_attributes(attributes)
        if fault:
            span.set_status(trace.StatusCode.ERROR, fault)
        span.end()

    def add(self, parent: str, name: str, start: float, end: float, **attributes: Any) -> None:
        context = _W3C.extract({"traceparent": parent})
        named = {f"minivllm.{key}": value for key, value in attributes.items() if value is not None}
        span = self._tracer.start_span(name, context, attributes=named, start_time=int(start * 1e9))
        span.end(int(end * 1e9))

    def add_timeline(self, timeline: RequestTimeline) -> None:
        for phase in timeline.phases:
            attributes = {"process": phase.process, "choice": phase.choice, **phase.attributes()}
            self.add(timeline.trace, phase.name, phase.start, phase.end, **attributes)

    def close(self) -> None:
        """Flush the spans, but only briefly: an exporter retries for long if no collector is up."""
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(FLUSH_TIMEOUT)
