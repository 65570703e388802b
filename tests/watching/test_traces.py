import itertools
import secrets

import grpc
import pytest
import structlog
from google.protobuf.message_factory import GetMessageClass

from minivllm.frontend.grpc.convert import load_service
from minivllm.tracing.setup import exporter_names, start_tracing
from minivllm.utils import host
from tests.support.server import eventually

PARENT = "b7ad6b7169203331"
PHASES = ["tokenize", "queue", "batch", "prefill", "decode"]
ASK = {"prompt": "My secret dog", "max_tokens": 9, "ignore_eos": True}


def parent(flags="01"):
    trace_id = secrets.token_hex(16)
    return trace_id, {"traceparent": f"00-{trace_id}-{PARENT}-{flags}"}


def whole_trace(collector, trace_id, count=7):
    return eventually(lambda: len(spans := collector.trace(trace_id)) >= count and spans)


def test_three_processes_add_to_the_callers_trace(watched, collector):
    trace_id, headers = parent()
    _, reply = watched.call("/generate", ASK, headers=headers)
    spans = whole_trace(collector, trace_id)
    root = spans.pop("POST /generate")
    assert root.raw.parent_span_id.hex() == PARENT and set(spans) == {*PHASES, "stream"}
    assert {span.raw.parent_span_id for span in spans.values()} == {root.raw.span_id}
    assert len({span.about["process.pid"] for span in spans.values()}) == 3
    assert (root.about["service.name"], root.about["deployment"]) == ("minivllm", "test")
    assert root.about["gen_ai.response.id"] == reply["id"]
    assert root.about["gen_ai.usage.output_tokens"] == root.about["gen_ai.request.max_tokens"] == 9
    assert root.about["gen_ai.operation.name"] == "text_completion"
    assert root.about["gen_ai.provider.name"] == "minivllm"
    assert root.about["gen_ai.request.seed"] == reply["seed"]
    assert spans["prefill"].about["minivllm.tokens"] == reply["usage"]["prompt_tokens"]
    assert spans["decode"].about["minivllm.tokens"] == 8
    edges = [(spans[n].raw.start_time_unix_nano, spans[n].raw.end_time_unix_nano) for n in PHASES]
    times = [root.raw.start_time_unix_nano, *itertools.chain(*edges), root.raw.end_time_unix_nano]
    assert times == sorted(times)
    assert "secret" not in repr(collector.spans) and f"trace_id={trace_id}" in watched.log()
    path, sent = collector.headers[-1]
    assert (path, sent["x-team"]) == ("/v1/traces", "blue")


def test_a_caller_that_does_not_sample_gets_no_spans(watched, collector):
    (quiet, off), (loud, on) = parent("00"), parent()
    for headers in (off, on):
        assert watched.call("/generate", ASK, headers=headers)[0] == 200
    assert whole_trace(collector, loud) and not collector.trace(quiet)


def test_a_bad_traceparent_begins_a_new_trace(watched, collector):
    _, reply = watched.call("/generate", ASK, headers={"traceparent": "00-banana"})
    [line] = eventually(lambda: [at for at in watched.log().splitlines() if reply["id"] in at])
    spans = whole_trace(collector, line.partition("trace_id=")[2].strip())
    assert not spans["POST /generate"].raw.parent_span_id


def test_a_refusal_is_traced_as_far_as_it_got(watched, collector):
    trace_id, headers = parent()
    watched.call("/generate", ASK | {"max_tokens": 9999}, headers=headers)
    spans = whole_trace(collector, trace_id, 2)
    assert spans["POST /generate"].about["error.type"] == "context_length_exceeded"
    assert set(spans) == {"POST /generate", "tokenize"}


def test_grpc_metadata_names_the_parent_too(watched, collector):
    trace_id, headers = parent()
    asked = GetMessageClass(load_service().methods_by_name["Generate"].input_type)
    request = asked(prompt=["My"], options={"max_tokens": 3, "ignore_eos": True})
    metadata = [*headers.items(), ("authorization", f"Bearer {watched.key}")]
    with grpc.insecure_channel(f"127.0.0.1:{watched.grpc_port}") as channel:
        call = channel.unary_unary("/minivllm.v1.Inference/Generate")
        call(request.SerializeToString(), metadata=metadata)
    assert "gRPC /generate" in whole_trace(collector, trace_id)


def test_export_over_grpc_with_a_service_name_and_at_exit(collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", collector.grpc_url)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "mine")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")
    (trace_id, headers), spans = parent(), start_tracing("scheduler")
    spans.add(headers["traceparent"], "queue", 1.0, 2.0)
    spans.close()
    assert whole_trace(collector, trace_id, 1)["queue"].about["service.name"] == "mine"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SERVICE_NAME": "only"}, []),
        ({"EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4317/"}, ["otlp_proto_grpc"]),
        ({"EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1", "SDK_DISABLED": "TRUE"}, []),
        ({"EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1", "TRACES_EXPORTER": "none"}, []),
        ({"TRACES_EXPORTER": "console, otlp"}, ["console", "otlp_proto_http"]),
    ],
)
def test_what_turns_it_on(variables, expected, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(f"OTEL_{name}", value)
    assert exporter_names() == expected


@pytest.mark.parametrize(("module", "cause"), [("absent", "[otel]"), ("json", "'pigeon'")])
def test_a_fault_only_gets_a_warning(module, cause, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "pigeon")
    monkeypatch.setitem(host.EXTRAS, "otel", (module,))
    monkeypatch.setattr("minivllm.tracing.setup.log", log := structlog.testing.CapturingLogger())
    assert start_tracing("frontend") is None and cause in log.calls[0].kwargs["cause"]
