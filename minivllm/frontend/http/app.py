"""The layers that a request passes before its route: an id, pacing, and who may call."""

import asyncio
import hashlib
import hmac
import ipaddress
from collections.abc import Callable
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from minivllm.api.endpoints import new_request_id
from minivllm.errors import RequestError
from minivllm.frontend import page
from minivllm.frontend.gateway import Gateway
from minivllm.frontend.http.responses import error_response
from minivllm.frontend.http.routes import routed
from minivllm.frontend.outcomes import Outcomes
from minivllm.settings import Settings

AT_A_TIME = 32  # new requests in one turn of the event loop


def create_app(gateway: Gateway, settings: Settings, loopback: bool, admin_key: str) -> ASGIApp:
    def check_caller(scope: Scope, headers: Headers) -> None:
        if scope["path"].startswith("/admin/"):
            check_key(headers.get("authorization", ""), admin_key, "admin")
        elif scope["path"] != "/health" and scope["path"] not in page.FILES:
            check_key(headers.get("authorization", ""), settings.api_key)

    app = _guarded(routed(gateway, settings), check_caller, gateway.outcomes)
    if settings.cors_origins:  # outside the key's check, since a preflight has no key
        app = CORSMiddleware(
            app,
            allow_origins=settings.cors_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["x-request-id", "retry-after"],
        )
    return _entrance(_guarded(app, BrowserGuard(settings, loopback).check, gateway.outcomes))


def _entrance(app: ASGIApp) -> ASGIApp:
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

        await app(scope, receive, send_with_id)

    return enter


def check_key(authorization: str, key: str | None, kind: str = "API") -> None:
    if key is None:
        return
    scheme, _, given = authorization.strip().partition(" ")
    # Digests, so that the time does not reveal the key's length either.
    digests = (hashlib.sha256(text.encode()).digest() for text in (given.strip(), key))
    if not (hmac.compare_digest(*digests) and scheme.lower() == "bearer"):
        cause = f"the {kind} key is wrong" if authorization else f"an {kind} key is required"
        message = f"{cause}; send Authorization: Bearer <key>"
        raise RequestError(message, "invalid_api_key", status=401)


class BrowserGuard:
    """Keeps foreign web pages from a keyless server, by Origin and Host, which none can forge."""

    def __init__(self, settings: Settings, loopback: bool) -> None:
        self._keyless = settings.api_key is None
        self._origins = settings.cors_origins
        self._hosts = {settings.host.lower(), "localhost", *settings.allowed_hosts}
        self._checks_host = bool(settings.allowed_hosts) or (self._keyless and loopback)

    def check(self, scope: Scope, headers: Headers) -> None:
        host = headers.get("host", "").lower()
        origin = headers.get("origin", "").lower()
        if self._checks_host and host and not self._known(name := _host_name(host)):
            why = f"this server does not answer to the name {name[:200]!r}; add it to allowed_hosts"
            raise RequestError(why, "host_not_allowed", status=403)
        allowed = "*" in self._origins or origin in self._origins
        foreign = origin and not allowed and origin.partition("://")[2] != host
        if foreign and (self._keyless or scope["method"] == "OPTIONS"):
            why = f"pages from {origin[:200]!r} may not call this server; add it to cors_origins"
            raise RequestError(why, "origin_not_allowed", status=403)

    def _known(self, name: str) -> bool:
        """Accept listed names and any IP address: a page can rebind only a name to this server."""
        if name in self._hosts or "*" in self._hosts or name.endswith(".localhost"):
            return True
        try:
            return bool(ipaddress.ip_address(name))
        except ValueError:
            return False


def _host_name(host: str) -> str:
    try:
        return (urlsplit(f"//{host}").hostname or host).removesuffix(".")
    except ValueError:
        return host


def _guarded(app: ASGIApp, check: Callable[[Scope, Headers], None], outcomes: Outcomes) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            check(scope, Headers(scope=scope))
        except RequestError as error:
            outcomes.refuse(error, scope["request_id"])
            return await error_response(error, scope)(scope, receive, send)
        await app(scope, receive, send)

    return guard
