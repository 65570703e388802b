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
from minivllm.frontend.gateway import LARGE_REPLY, Gateway, catch_bugs, client_left
from minivllm.frontend.grpc import convert
from minivllm.frontend.keys import Caller
from minivllm.frontend.reply import Reply
from minivllm.settings import Settings
from minivllm.utils.host import listen, url

HEALTH_INTERVAL = 0.25  # seconds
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


async def _abort(error: RequestError, _: Any, context: Any) -> None:
    """End a call with an error. With `error` bound, this is a method's handler."""
    details = [("code", error.code), ("param", error.param or "")]
    if error.status == 429:
        details.append(("retry-after", str(error.retry_after)))
    await context.abort(CODES.get(error.status, Code.INTERNAL), str(error), tuple(details))


class KeyCheck(grpc.aio.ServerInterceptor):  # type: ignore[misc]
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        try:
            if not details.method.startswith(f"/{health.SERVICE_NAME}/"):
                self._gateway.keys.identify(dict(details.invocation_metadata))
        except RequestError as error:
            self._gateway.outcomes.refuse(error)
            return grpc.stream_stream_rpc_method_handler(functools.partial(_abort, error))
        return await continuation(details)


class Method:
    """One method of the service. All but the one for stats are served by an HTTP endpoint."""

    def __init__(self, gateway: Gateway, descriptor: Any) -> None:
        self._gateway = gateway
        self._descriptor = descriptor
        self._path = PATHS.get(descriptor.name.removesuffix("Stream"), "")
        self._reply_type = GetMessageClass(descriptor.output_type)

    def handler(self) -> Any:
        parse = GetMessageClass(self._descriptor.input_type).FromString
        serialize = self._reply_type.SerializeToString
        if self._descriptor.server_streaming:
            return grpc.unary_stream_rpc_method_handler(self._stream, parse, serialize)
        run = self._whole if self._path else self._stats
        return grpc.unary_unary_rpc_method_handler(run, parse, serialize)

    async def _whole(self, request: Any, context: Any) -> Any:
        async with self._exchange(request, context) as (endpoint, reply):
            choices = await self._gateway.gather(reply)

            def write() -> Any:
                return self._reply_type(**convert.whole_reply(endpoint, choices))

            return await asyncio.to_thread(write) if reply.taken_bytes > LARGE_REPLY else write()

    async def _stream(self, request: Any, context: Any) -> None:
        async with self._exchange(request, context) as (endpoint, reply):
            usage = StreamUsage(endpoint.request)
            async for index, delta in self._gateway.deltas(reply):
                usage.add(index, delta)
                fields = convert.stream_event(endpoint.request, index, delta, usage.final())
                try:
                    await context.write(self._reply_type(**fields))
                except grpc.aio.BaseError:
                    raise client_left() from None

    async def _stats(self, request: Any, context: Any) -> Any:
        stats = self._gateway.stats(self._caller(context))
        main = {name: stats.get(name) for name in ("status", "queue_depth", "active_requests")}
        return self._reply_type(**main, json=json.dumps(stats))

    def _caller(self, context: Any) -> Caller:
        return self._gateway.keys.identify(dict(context.invocation_metadata()))

    @contextlib.asynccontextmanager
    async def _exchange(
        self, request: Any, context: Any
    ) -> AsyncIterator[tuple[ModelEndpoint, Reply]]:
        """Submit a call's request. If the client cancels, gRPC cancels the handler and so this."""
        request_id = new_request_id()
        endpoint = None
        await context.send_initial_metadata((("x-request-id", request_id),))
        try:
            with catch_bugs(request_id):
                catalog = self._gateway.catalog(caller := self._caller(context))
                body = convert.to_body(request)
                endpoint = MODEL_ENDPOINTS[self._path](body, request_id, catalog)
            origin = (f"gRPC {self._path}", dict(context.invocation_metadata()), caller)
            with self._gateway.exchange(endpoint.request, *origin) as reply:
                yield endpoint, reply
        except RequestError as error:
            if endpoint is None:  # else the gateway has logged the error
                self._gateway.outcomes.refuse(error, request_id)
            await _abort(error, request, context)


class GrpcServer:
    def __init__(self, gateway: Gateway, settings: Settings, port: int) -> None:
        with listen(settings.host, port, "grpc_port") as probe:  # for its clear errors
            address = url(probe.getsockname()[0], port).removeprefix("http://")
        self._gateway = gateway
        self._described = convert.load_service()
        self._server = server = grpc.aio.server(
            interceptors=[KeyCheck(gateway)],
            options=[("grpc.max_receive_message_length", MAX_BODY_BYTES), ("grpc.so_reuseport", 0)],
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
