"""The layers that a request passes before its route: an id, pacing, room, and who may call."""

import asyncio
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from minivllm.api.endpoints import new_request_id
from minivllm.errors import RequestError
from minivllm.frontend import page
from minivllm.frontend.gateway import Gateway
from minivllm.frontend.http.browsers import BrowserGuard
from minivllm.frontend.http.responses import error_response
from minivllm.frontend.http.routes import routed
from minivllm.frontend.intake import Intake, Share
from minivllm.frontend.keys import check_admin_key
from minivllm.frontend.outcomes import Outcomes
from minivllm.settings import Settings

WATCHED = ("/metrics", "/server/stats")  # these answer even with no room for another request
AT_A_TIME = 32  # new requests in one turn of the event loop


def create_app(gateway: Gateway, settings: Settings, loopback: bool, admin_key: str) -> ASGIApp:
    def check_caller(scope: Scope, headers: Headers) -> None:
        if scope["path"].startswith("/admin/"):
            check_admin_key(headers, admin_key)
            scope["caller"] = gateway.keys.unnamed
        elif scope["path"] != "/health" and scope["path"] not in page.FILES:
            if scope.get("refusal") and scope["path"] not in WATCHED:
                raise scope.pop("refusal")
            scope["caller"] = gateway.keys.identify(headers)

    app = _guarded(routed(gateway), check_caller, gateway.outcomes)
    if settings.cors_origins:  # outside the key's check, since a preflight has no key
        app = CORSMiddleware(
            app,
            allow_origins=settings.cors_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["x-request-id", "retry-after"],
        )
    browsers = BrowserGuard(settings, gateway.keys, loopback)
    return _entrance(_guarded(app, browsers.check, gateway.outcomes), gateway.intake)


def _entrance(app: ASGIApp, intake: Intake) -> ASGIApp:
    """Give each request an id, and pace a burst so that /health and open streams get turns."""
    turnstile = asyncio.Semaphore(AT_A_TIME)

    async def enter(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "POST":
            async with turnstile:
                await asyncio.sleep(0)
        scope["request_id"] = request_id = new_request_id()
        scope["send_body"] = send  # for streams, past the layers that touch only headers

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        scope["share"] = share = Share(intake)
        try:
            await app(scope, receive, send_with_id)
        finally:
            share.close()
            del scope["send_body"]  # it refers to the scope, and a cycle would wait for the GC

    return enter


def _guarded(app: ASGIApp, check: Callable[[Scope, Headers], None], outcomes: Outcomes) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            check(scope, Headers(scope=scope))
        except RequestError as error:
            outcomes.refuse(error, scope["request_id"])
            return await error_response(error, scope)(scope, receive, send)
        await app(scope, receive, send)

    return guard
