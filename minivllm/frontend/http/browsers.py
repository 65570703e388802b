"""Keep foreign web pages from driving the server through a user's browser."""

import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import Scope

from minivllm.errors import RequestError
from minivllm.frontend.keys import Keys
from minivllm.settings import Settings


class BrowserGuard:
    """Keeps foreign web pages from a keyless server, by Origin and Host, which none can forge."""

    def __init__(self, settings: Settings, keys: Keys, loopback: bool) -> None:
        self._keys = keys
        self._loopback = loopback
        self._origins = settings.cors_origins
        self._hosts = {settings.host.lower(), "localhost", *settings.allowed_hosts}
        self._hosts_listed = bool(settings.allowed_hosts)

    def check(self, scope: Scope, headers: Headers) -> None:
        host = headers.get("host", "").lower()
        origin = headers.get("origin", "").lower()
        keyless = not self._keys.required
        checks_host = self._hosts_listed or (keyless and self._loopback)
        if checks_host and host and not self._known(name := _host_name(host)):
            why = f"this server does not answer to the name {name[:200]!r}; add it to allowed_hosts"
            raise RequestError(why, "host_not_allowed", status=403)
        allowed = "*" in self._origins or origin in self._origins
        foreign = origin and not allowed and origin.partition("://")[2] != host
        if foreign and (keyless or scope["method"] == "OPTIONS"):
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
