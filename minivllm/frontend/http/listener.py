"""The TCP socket that the server listens on."""

import errno
import socket

from minivllm.errors import SettingsError

BACKLOG = 4096


def listen(host: str, port: int, setting: str = "port") -> socket.socket:
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        return socket.create_server(address, family=family, backlog=BACKLOG)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise SettingsError(
                f"port {port} on {host} is already in use; stop what has it, "
                f"or choose another with --{setting.replace('_', '-')} "
                f"or MINIVLLM_{setting.upper()}"
            ) from None
        cause = getattr(error, "strerror", error)
        raise SettingsError(f"cannot listen on host {host!r}, port {port}: {cause}") from None


def url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
