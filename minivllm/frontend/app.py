"""The HTTP routes."""

import secrets
import time
from typing import Any

import structlog
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from minivllm.errors import RequestError
from minivllm.frontend.bodies import Body, read_body
from minivllm.frontend.formats import NativeFormat, OpenAIFormat
from minivllm.frontend.gateway import Gateway
from minivllm.frontend.responses import Generation, error_response, json_response
from minivllm.params import make_request
from minivllm.settings import Settings

NATIVE_MAX_TOKENS, OPENAI_MAX_TOKENS = 512, 16  # for a request that names none

log = structlog.get_logger()


class Routes:
    def __init__(self, gateway: Gateway, settings: Settings) -> None:
        self._gateway, self._created = gateway, int(time.time())
        self._name = settings.served_model_name or settings.model
        self._names = {self._name.lower(), settings.model.lower()}

    async def generate(self, http: Request) -> Response:
        body = await self._body(http)
        request = make_request(
            http.scope["request_id"], body.prompt, body.params, NATIVE_MAX_TOKENS
        )
        accepts_events = "text/event-stream" in http.headers.get("accept", "").lower()
        stream = accepts_events if body.stream is None else body.stream
        return Generation(self._gateway, request, NativeFormat(request, self._name), stream)

    async def completions(self, http: Request) -> Response:
        body = await self._body(http)
        request = make_request(
            http.scope["request_id"], body.prompt, body.params, OPENAI_MAX_TOKENS
        )
        form = OpenAIFormat(request, self._name, body.include_usage)
        return Generation(self._gateway, request, form, bool(body.stream))

    async def models(self, _: Request) -> Response:
        card = {
            "id": self._name,
            "object": "model",
            "created": self._created,
            "owned_by": "minivllm",
        }
        if loaded := self._gateway.model:
            card |= {"root": loaded.manifest.name, "max_model_len": loaded.max_model_len}
        return json_response({"object": "list", "data": [card]})

    async def health(self, _: Request) -> Response:
        if (status := self._gateway.status()) != "ok":
            return error_response(RequestError(f"the server is {status}", status, status=503))
        return json_response({"status": status})

    async def stats(self, _: Request) -> Response:
        return json_response(self._gateway.stats())

    async def _body(self, http: Request) -> Body:
        body = await read_body(http)
        if body.model and body.model.lower() not in self._names:
            message = f"the model {body.model[:200]!r} is not served here; use {self._name!r}"
            raise RequestError(message, "model_not_found", "model", 404)
        return body


def create_app(gateway: Gateway, settings: Settings) -> ASGIApp:
    routes = Routes(gateway, settings)
    app = Starlette(
        routes=[
            Route("/v1/completions", routes.completions, methods=["POST"]),
            Route("/generate", routes.generate, methods=["POST"]),
            Route("/v1/models", routes.models),
            Route("/health", routes.health),
            Route("/server/stats", routes.stats),
        ],
        exception_handlers={RequestError: _refuse, HTTPException: _no_route, Exception: _crashed},
    )
    return _with_request_ids(app)


def _with_request_ids(app: ASGIApp) -> ASGIApp:
    async def identified(scope: Scope, receive: Receive, send: Send) -> None:
        scope["request_id"] = request_id = f"req-{secrets.token_hex(8)}"

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        await app(scope, receive, send_with_id)

    return identified


async def _refuse(http: Request, error: Any) -> Response:
    log.info("request", request_id=http.scope["request_id"], reason=error.code, error=str(error))
    return error_response(error)


async def _no_route(http: Request, error: Any) -> Response:
    message = f"{error.detail}: {http.method} {http.scope['path'][:200]}"
    code = error.detail.lower().replace(" ", "_")
    response = error_response(RequestError(message, code, status=error.status_code))
    response.headers.update(error.headers or {})
    return response


async def _crashed(_: Request, __: Exception) -> Response:
    return error_response(RequestError("internal error; see the log", "internal_error", status=500))
