"""The gRPC server: the HTTP routes' checks and gateway, behind minivllm.proto."""

import asyncio
import contextlib
import functools
import json
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from minivllm.api.checks import MAX_BODY_BYTES
from minivllm.api.dialects.base import ModelEndpoint
from minivllm.api.endpoints import MODEL_ENDPOINTS, new_request_id
from minivllm.api.results import StreamUsage
from minivllm.errors import RequestError, SettingsError
from minivllm.frontend import limits
from minivllm.frontend.gateway import LARGE_REPLY, Gateway, catch_bugs, client_left
from minivllm.frontend.grpc import convert, messages
from minivllm.frontend.intake import Share, detached
from minivllm.frontend.keys import Caller
from minivllm.frontend.reply import Reply
from minivllm.settings import Settings
from minivllm.utils.host import listen, url

HEALTH_INTERVAL = 0.25  # seconds
QUICK_BYTES = 2048  # of a message that is checked on the loop
Code = grpc.StatusCode
CODES = {
    400: Code.INVALID_ARGUMENT,
    401: Code.UNAUTHENTICATED,
    404: Code.NOT_FOUND,
    408: Code.DEADLINE_EXCEEDED,
    413: Code.RESOURCE_EXHAUSTED,
    429: Code.RESOURCE_EXHAUSTED,
    503: Code.UNAVAILABLE,
}
PATHS = {"Generate": "/generate", "Chat": "/chat", "Embed": "/embeddings"}


async def _abort(error: RequestError, request_id: str, _: Any, context: Any) -> None:
    """End a call with an error. With the first two arguments bound, this is a method's handler."""
    details = [("code", error.code), ("param", error.param or ""), ("x-request-id", request_id)]
    if error.status in (429, 503):
        details.append(("retry-after", str(error.retry_after)))
    await context.abort(CODES.get(error.status, Code.INTERNAL), str(error), tuple(details))


class KeyCheck(grpc.aio.ServerInterceptor):  # type: ignore[misc]
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        if details.method.startswith(f"/{health.SERVICE_NAME}/"):
            return (handler := await continuation(details)) and self._limited(handler)
        try:
            self._gateway.keys.identify(dict(details.invocation_metadata))
        except RequestError as error:
            self._gateway.outcomes.refuse(error, request_id := new_request_id())
            refuse = functools.partial(_abort, error, request_id)
            return grpc.stream_stream_rpc_method_handler(refuse)
        return await continuation(details)

    def _limited(self, handler: Any) -> Any:
        """A health check needs no key, so its message too must come within the limits."""

        async def run(_: Any, context: Any) -> Any:
            try:
                with contextlib.closing(Share(self._gateway.intake)) as share:
                    request = handler.request_deserializer(await messages.receive(context, share))
            except RequestError as error:
                await _abort(error, new_request_id(), None, context)
            return await (handler.unary_unary or handler.unary_stream)(request, context)

        return _handler(run, handler.response_streaming, handler.response_serializer)


def _handler(run: Callable[[Any, Any], Any], streams: bool, serialize: Any) -> Any:
    """Have `run` read the call's one message as a stream, or gRPC would wait for it for ever."""
    if streams:
        return grpc.stream_stream_rpc_method_handler(run, None, serialize)
    return grpc.stream_unary_rpc_method_handler(run, None, serialize)


class Method:
    """One method of the service. All but the one for stats are served by an HTTP endpoint."""

    def __init__(self, gateway: Gateway, descriptor: Any) -> None:
        self._gateway = gateway
        self._descriptor = descriptor
        self._path = PATHS.get(descriptor.name.removesuffix("Stream"), "")
        self._request_type = GetMessageClass(descriptor.input_type)
        self._reply_type = GetMessageClass(descriptor.output_type)

    def handler(self) -> Any:
        streams = self._descriptor.server_streaming
        run = self._stream if streams else self._whole if self._path else self._stats
        return _handler(run, streams, self._reply_type.SerializeToString)

    async def _whole(self, _: Any, context: Any) -> Any:
        async with self._exchange(context) as (endpoint, reply):
            choices = await self._gateway.gather(reply)
            write = functools.partial(convert.whole_reply, self._reply_type, endpoint, choices)
            return await asyncio.to_thread(write) if reply.taken_bytes > LARGE_REPLY else write()

    async def _stream(self, _: Any, context: Any) -> None:
        async with self._exchange(context) as (endpoint, reply):
            usage = StreamUsage(endpoint.request)
            async for index, delta in self._gateway.deltas(reply):
                usage.add(index, delta)
                for fields in convert.stream_events(endpoint, index, delta, usage.final()):
                    try:
                        await context.write(self._reply_type(**fields))
                    except grpc.aio.BaseError:
                        raise client_left() from None

    async def _stats(self, _: Any, context: Any) -> Any:
        stats = self._gateway.stats(self._caller(context))
        main = {name: stats.get(name) for name in ("status", "queue_depth", "active_requests")}
        return self._reply_type(**main, json=json.dumps(stats))

    def _caller(self, context: Any) -> Caller:
        return self._gateway.keys.identify(dict(context.invocation_metadata()))

    async def _accept(self, context: Any, share: Share, request_id: str) -> ModelEndpoint:
        data = await messages.receive(context, share)
        if error := self._gateway.over_limit(caller := self._caller(context)):
            raise error
        catalog = self._gateway.catalog(caller)

        def work() -> ModelEndpoint:
            body = convert.to_body(messages.parse(self._request_type, data))
            return MODEL_ENDPOINTS[self._path](body, request_id, catalog)

        with catch_bugs(request_id):
            return await share.intake.check(share, work, quick=len(data) <= QUICK_BYTES)

    @contextlib.asynccontextmanager
    async def _exchange(self, context: Any) -> AsyncIterator[tuple[ModelEndpoint, Reply]]:
        """Submit a call's request. If the client cancels, gRPC cancels the handler and so this."""
        request_id = new_request_id()
        endpoint = None
        try:
            with contextlib.closing(Share(self._gateway.intake)) as share:
                endpoint = await self._accept(context, share, request_id)
                metadata = dict(context.invocation_metadata())
                origin = (f"gRPC {self._path}", metadata, self._caller(context))
                with self._gateway.exchange(endpoint.request, *origin) as reply:
                    await reply.start()  # a client retries only calls that have had no metadata
                    await context.send_initial_metadata((("x-request-id", request_id),))
                    yield endpoint, reply
        except RequestError as error:
            if endpoint is None:  # else the gateway has logged the error
                self._gateway.outcomes.refuse(error, request_id)
            await _abort(detached(error), request_id, None, context)


class GrpcServer:
    def __init__(self, gateway: Gateway, settings: Settings, port: int) -> None:
        with listen(settings.host, port, "grpc_port") as probe:  # for its clear errors
            address = url(probe.getsockname()[0], port).removeprefix("http://")
        self._gateway = gateway
        self._described = convert.load_service()
        options = {
            "grpc.max_receive_message_length": MAX_BODY_BYTES,
            "grpc.so_reuseport": 0,
            "grpc.max_allowed_incoming_connections": limits.grpc_connections(settings),
            "grpc.server_handshake_timeout_ms": int(1000 * limits.GRPC_HANDSHAKE_TIMEOUT),
            "grpc.max_connection_idle_ms": int(1000 * limits.HEAD_TIMEOUT),
        }
        self._server = server = grpc.aio.server(
            interceptors=[KeyCheck(gateway)], options=list(options.items())
        )
        name = self._described.full_name
        handlers = {each.name: Method(gateway, each).handler() for each in self._described.methods}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        services = [name, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(services, server)
        try:
            if cert := settings.tls_cert:
                pair = ((settings.tls_key or cert).read_bytes(), cert.read_bytes())
                server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
            else:
                server.add_insecure_port(address)
        except RuntimeError:
            raise SettingsError(f"cannot listen for gRPC on {address}") from None

    async def start(self) -> None:
        self._reporting = asyncio.create_task(self._report_health())  # runs before any call does
        await self._server.start()

    async def stop(self, grace: float) -> None:
        self._reporting.cancel()
        await self._server.stop(grace)

    async def _report_health(self) -> None:
        answers = health_pb2.HealthCheckResponse
        while True:
            status = answers.SERVING if self._gateway.status() == "ok" else answers.NOT_SERVING
            for name in ("", self._described.full_name):
                await self._health.set(name, status)
            await asyncio.sleep(HEALTH_INTERVAL)
