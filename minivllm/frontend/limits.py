"""How many connections the frontend keeps, and how long it waits for a client."""

import resource

from minivllm.errors import RequestError
from minivllm.settings import Settings

HEAD_TIMEOUT = 30.0  # seconds for a connection's first byte, a TLS handshake, or a request's head
BODY_TIMEOUT = 30.0  # seconds of silence in a body
UPLOAD_TIMEOUT = 600.0  # seconds for a whole body
MESSAGE_TIMEOUT = 60.0  # seconds for a gRPC call's message
GRPC_HANDSHAKE_TIMEOUT = 5.0  # seconds; short, since no gRPC connection can be made to give way
IDLE_TIMEOUT = 620.0  # seconds between requests; longer than load balancers keep a connection
RESERVED_FILES = 128  # for the ring's sockets, imports, and connections that are being closed
GRPC_SHARE = 4  # one connection in this many is for the gRPC port, if there is one


def most_connections(settings: Settings) -> int:
    """Return `max_connections`, within the limit on open files."""
    total = settings.max_connections
    if (files := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) != resource.RLIM_INFINITY:
        total = min(total, max(files - RESERVED_FILES, files // 4))
    return total


def grpc_connections(settings: Settings) -> int:
    return most_connections(settings) // GRPC_SHARE


def http_connections(settings: Settings) -> int:
    return most_connections(settings) - (grpc_connections(settings) if settings.grpc_port else 0)


def timed_out(what: str, seconds: float) -> RequestError:
    return RequestError(f"{what} did not come within {seconds:g} s", "request_timeout", status=408)
