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

from minivllm.api.checks import MAX_BODY_BYTES, Json
from minivllm.api.endpoints import Call, accept, new_request_id
from minivllm.api.results import Choice, total_usage, usage
from minivllm.errors import RequestError, SettingsError
from minivllm.frontend.gateway import LARGE_REPLY, Gateway
from minivllm.frontend.grpc import convert
from minivllm.frontend.http.guards import check_key
from minivllm.frontend.http.listener import listen, url
from minivllm.frontend.outcomes import Outcomes
from minivllm.frontend.reply import Reply
from minivllm.settings import Settings

HEALTH_INTERVAL = 0.25  # seconds
Code = grpc.StatusCode
CODES = {
    400: Code.INVALID_ARGUMENT,
    401: Code.UNAUTHENTICATED,
    404: Code.NOT_FOUND,
    408: Code.DEADLINE_EXCEEDED,
    413: Code.RESOURCE_EXHAUSTED,
    503: Code.UNAVAILABLE,
}
PATHS = {"Generate": "/generate", "Chat": "/chat", "Embed": "/embeddings"}


async def _abort(context: Any, error: RequestError) -> None:
    details = (("code", error.code), ("param", error.param or ""))
    await context.abort(CODES.get(error.status, Code.INTERNAL), str(error), details)


class KeyCheck(grpc.aio.ServerInterceptor):  # type: ignore[misc]
    def __init__(self, key: str | None, outcomes: Outcomes) -> None:
        self._key, self._outcomes = key, outcomes

    async def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        try:
            if not details.method.startswith(f"/{health.SERVICE_NAME}/"):
                check_key(dict(details.invocation_metadata).get("authorization", ""), self._key)
        except RequestError as error:
            self._outcomes.refuse(error)
            return grpc.stream_stream_rpc_method_handler(functools.partial(self._refuse, error))
        return await continuation(details)

    async def _refuse(self, error: RequestError, _: Any, context: Any) -> None:
        await _abort(context, error)


class Service:
    """Each method is given the class of its reply."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def whole(self, path: str, kind: Any, request: Any, context: Any) -> Any:
        async with self._exchange(path, request, context) as (call, reply):
            choices = await self._gateway.gather(reply)
            if reply.taken_bytes > LARGE_REPLY:
                return await asyncio.to_thread(lambda: kind(**_reply(call, choices)))
            return kind(**_reply(call, choices))

    async def stream(self, path: str, kind: Any, request: Any, context: Any) -> None:
        async with self._exchange(path, request, context) as (call, reply):
            ended = 0
            async for index, delta in self._gateway.deltas(reply):
                fields: Json = {
                    "id": call.message.id,
                    "choice": convert.part_of_choice(index, delta),
                }
                ended += delta.finish is not None
                if ended == reply.choices:
                    used = convert.usage_fields(usage(reply.finishes, reply.n))
                    fields |= {"usage": used, "seed": call.format().seed}
                await context.write(kind(**fields))

    async def stats(self, kind: Any, _: Any, __: Any) -> Any:
        stats = self._gateway.stats()
        main = {name: stats.get(name) for name in ("status", "queue_depth", "active_requests")}
        return kind(**main, json=json.dumps(stats))

    @contextlib.asynccontextmanager
    async def _exchange(
        self, path: str, request: Any, context: Any
    ) -> AsyncIterator[tuple[Call, Reply]]:
        """gRPC cancels the handler of a call that is cancelled, which ends the exchange."""
        request_id, call = new_request_id(), None
        try:
            await context.send_initial_metadata((("x-request-id", request_id),))
            call = accept(path, convert.to_body(request), request_id, self._gateway.names)
            metadata = dict(context.invocation_metadata())
            with self._gateway.exchange(call.message, f"gRPC {path}", metadata) as reply:
                yield call, reply
        except RequestError as error:
            if call is None:  # else the gateway has logged it
                self._gateway.outcomes.refuse(error, request_id)
            await _abort(context, error)


def _reply(call: Call, choices: list[Choice]) -> Json:
    form = call.format()
    used = convert.usage_fields(total_usage(choices, form.request.n))
    head = {"id": form.request.id, "model": form.model, "usage": used}
    if form.request.pooling:
        return head | {"embeddings": [{"values": choice.vector()} for choice in choices]}
    listed = [convert.whole_choice(index, choice) for index, choice in enumerate(choices)]
    return head | {"choices": listed, "seed": form.seed}


def _handler(service: Service, method: Any) -> Any:
    asked, answer = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
    path, run = PATHS.get(method.name.removesuffix("Stream")), service.whole
    make = grpc.unary_unary_rpc_method_handler
    if method.server_streaming:
        run, make = service.stream, grpc.unary_stream_rpc_method_handler
    bound = (
        functools.partial(run, path, answer) if path else functools.partial(service.stats, answer)
    )
    return make(bound, asked.FromString, answer.SerializeToString)


class GrpcServer:
    def __init__(self, gateway: Gateway, settings: Settings, port: int) -> None:
        with listen(settings.host, port, "grpc_port") as probe:  # for its clear errors
            address = url(probe.getsockname()[0], port).removeprefix("http://")
        self._gateway, self._described = gateway, convert.load_service()
        self._server = server = grpc.aio.server(
            interceptors=[KeyCheck(settings.api_key, gateway.outcomes)],
            options=[("grpc.max_receive_message_length", MAX_BODY_BYTES), ("grpc.so_reuseport", 0)],
        )
        service, name = Service(gateway), self._described.full_name
        handlers = {method.name: _handler(service, method) for method in self._described.methods}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        reflection.enable_server_reflection(
            [name, health.SERVICE_NAME, reflection.SERVICE_NAME], server
        )
        try:
            server.add_insecure_port(address)
        except RuntimeError:
            raise SettingsError(f"cannot listen for gRPC on {address}") from None

    async def start(self) -> None:
        await self._report_health()
        await self._server.start()
        self._reporting = asyncio.create_task(self._keep_reporting())

    async def stop(self, grace: float) -> None:
        self._reporting.cancel()
        await self._server.stop(grace)

    async def _keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(HEALTH_INTERVAL)
            await self._report_health()

    async def _report_health(self) -> None:
        answers = health_pb2.HealthCheckResponse
        status = answers.SERVING if self._gateway.status() == "ok" else answers.NOT_SERVING
        for name in ("", self._described.full_name):
            await self._health.set(name, status)
