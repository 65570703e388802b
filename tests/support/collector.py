"""An OTLP collector on loopback, for HTTP and gRPC. It decodes with OpenTelemetry's own classes."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service


def plain(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


class Collector:
    def __init__(self):
        self.spans, self.headers, collector = [], [], self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                collector.headers.append((self.path, self.headers))
                collector.Export(messages.ExportTraceServiceRequest.FromString(body), None)
                self.send_response(200)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self._http.serve_forever, args=(0.05,), daemon=True).start()
        self._grpc = grpc.server(ThreadPoolExecutor(1))
        service.add_TraceServiceServicer_to_server(self, self._grpc)
        self.http_url = f"http://127.0.0.1:{self._http.server_port}"
        self.grpc_url = f"http://127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"
        self._grpc.start()

    def Export(self, request, _):
        for group in request.resource_spans:
            for span in (span for scope in group.scope_spans for span in scope.spans):
                about = plain([*group.resource.attributes, *span.attributes])
                self.spans.append(SimpleNamespace(raw=span, name=span.name, about=about))
        return messages.ExportTraceServiceResponse()

    def trace(self, trace_id):
        return {span.name: span for span in self.spans if span.raw.trace_id.hex() == trace_id}

    def close(self):
        self._http.shutdown()
        self._http.server_close()
        self._grpc.stop(0)
