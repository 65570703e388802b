"""Who may call: the API key, and the checks that keep foreign web pages from a keyless server."""

import hashlib
import hmac
import ipaddress
from collections.abc import Callable
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from minivllm.errors import RequestError
from minivllm.frontend.http.responses import error_response
from minivllm.frontend.outcomes import Outcomes
from minivllm.settings import Settings


def check_key(authorization: str, key: str | None, kind: str = "API") -> None:
    if key is None:
        return
    scheme, _, given = authorization.strip().partition(" ")
    # Digests, so that the time does not tell the key's length either.
    digests = (hashlib.sha256(text.encode()).digest() for text in (given.strip(), key))
    if not (hmac.compare_digest(*digests) and scheme.lower() == "bearer"):
        cause = f"the {kind} key is wrong" if authorization else f"an {kind} key is required"
        raise RequestError(
            f"{cause}; send Authorization: Bearer <key>", "invalid_api_key", status=401
        )


class BrowserGuard:
    """A page can send a request anywhere, but cannot hide its origin or the name that it used."""

    def __init__(self, settings: Settings, loopback: bool) -> None:
        self._keyless, self._origins = settings.api_key is None, settings.cors_origins
        self._hosts = {settings.host.lower(), "localhost", *settings.allowed_hosts}
        self._checks_host = bool(settings.allowed_hosts) or (self._keyless and loopback)

    def check(self, scope: Scope, headers: Headers) -> None:
        host, origin = headers.get("host", "").lower(), headers.get("origin", "").lower()
        if self._checks_host and host and not self._known(name := _host_name(host)):
            message = (
                f"this server does not answer to the name {name[:200]!r}; add it to allowed_hosts"
            )
            raise RequestError(message, "host_not_allowed", status=403)
        allowed = "*" in self._origins or origin in self._origins
        foreign = origin and not allowed and origin.partition("://")[2] != host
        if foreign and (self._keyless or scope["method"] == "OPTIONS"):
            message = (
                f"pages from {origin[:200]!r} may not call this server; add it to cors_origins"
            )
            raise RequestError(message, "origin_not_allowed", status=403)

    def _known(self, name: str) -> bool:
        """A page could make a name of its own resolve to us, but an address is what it is."""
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


def guarded(app: ASGIApp, check: Callable[[Scope, Headers], None], outcomes: Outcomes) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            check(scope, Headers(scope=scope))
        except RequestError as error:
            outcomes.refuse(error, scope["request_id"])
            return await error_response(error, scope)(scope, receive, send)
        await app(scope, receive, send)

    return guard
