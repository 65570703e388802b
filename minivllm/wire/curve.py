"""Sockets between machines: tcp, encrypted with CURVE, and closed to keys that were not named.

Each process makes its own key pair as it starts, and only the public halves ever travel.
"""

import zmq
from zmq.auth.thread import ThreadAuthenticator


def tcp_url(host: str, port: int | str) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


class Identity:
    def __init__(self) -> None:
        public, self._secret = zmq.curve_keypair()
        self.key = public.decode()

    def listen(self, socket: "zmq.Socket[bytes]", host: str) -> int:
        """On a free port, which it returns. Call `admit_only` first."""
        socket.curve_server, socket.curve_secretkey = True, self._secret
        socket.ipv6 = ":" in host
        socket.bind(tcp_url(host, "*"))
        return int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def call(self, socket: "zmq.Socket[bytes]", host: str, port: int, key: str) -> None:
        """A broken connection stays so: a new one would hide that messages were lost."""
        socket.curve_publickey, socket.curve_secretkey = self.key.encode(), self._secret
        socket.curve_serverkey, socket.reconnect_ivl, socket.linger = key.encode(), -1, 0
        socket.ipv6 = ":" in host
        socket.connect(tcp_url(host, port))


class _Guests:
    def __init__(self, keys: list[str]) -> None:
        self._keys = {key.encode() for key in keys}

    def callback(self, _domain: str, key: bytes) -> bool:
        return key in self._keys


def admit_only(context: "zmq.Context[zmq.Socket[bytes]]", keys: list[str]) -> ThreadAuthenticator:
    """Without this, CURVE lets in anyone who knows the listener's public key."""
    guard = ThreadAuthenticator(context)
    guard.configure_curve_callback(credentials_provider=_Guests(keys))
    guard.start()
    return guard
