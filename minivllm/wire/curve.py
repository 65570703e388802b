"""Sockets between machines: tcp, encrypted with CURVE, and closed to keys that were not named.

Each process makes its own key pair as it starts, and only the public halves ever travel.
"""

from types import SimpleNamespace

import zmq
from zmq.auth.thread import ThreadAuthenticator


def tcp_url(host: str, port: int | str) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


class Identity:
    def __init__(self) -> None:
        public, self._secret = zmq.curve_keypair()
        self.key = public.decode()

    def listen(self, socket: "zmq.Socket[bytes]", host: str) -> int:
        """Bind to a free port, and return the port. Call `admit_only` first."""
        socket.curve_server = True
        socket.curve_secretkey = self._secret
        socket.ipv6 = ":" in host
        socket.bind(tcp_url(host, "*"))
        return int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def call(self, socket: "zmq.Socket[bytes]", host: str, port: int, key: str) -> None:
        """Connect, and never reconnect: a new connection would hide that messages were lost."""
        socket.curve_publickey, socket.curve_secretkey = self.key.encode(), self._secret
        socket.curve_serverkey = key.encode()
        socket.reconnect_ivl = -1
        socket.linger = 0
        socket.ipv6 = ":" in host
        socket.connect(tcp_url(host, port))


def admit_only(context: "zmq.Context[zmq.Socket[bytes]]", keys: list[str]) -> ThreadAuthenticator:
    """Accept only these keys. By default CURVE accepts anyone who knows the listener's key."""
    allowed = SimpleNamespace(callback=lambda _domain, key: key.decode() in keys)
    authenticator = ThreadAuthenticator(context)
    authenticator.configure_curve_callback(credentials_provider=allowed)
    authenticator.start()
    return authenticator
