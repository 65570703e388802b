"""The two ends of the link between the scheduler and a worker on another machine.

The worker listens, so the server's machine opens no port for it. The sockets are tcp, encrypted
with CURVE, and closed to keys that were not named. Each process makes its own key pair as it
starts, and only the public halves ever travel.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from types import SimpleNamespace

import zmq
from msgspec.structs import replace
from zmq.auth.thread import ThreadAuthenticator

from minivllm.errors import MinivllmError
from minivllm.wire import codec
from minivllm.wire import messages as m
from minivllm.wire.folder import RunFolder
from minivllm.wire.transport import Transport, waiting_frames, without_stamp

CONNECT_TIMEOUT = 20  # seconds that a worker waits for the scheduler to be connected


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

    def connect(self, socket: "zmq.Socket[bytes]", host: str, port: int, key: str) -> None:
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


class WorkerEnd:
    """A worker's sockets, in place of a `Transport`. Every message goes to the scheduler."""

    def __init__(self, spawn: m.Spawn, fail: Callable[[BaseException], None]) -> None:
        self.name = spawn.child
        self._fail = fail
        self._lock = threading.Lock()
        self._context = zmq.Context()
        self._context.sndhwm = self._context.rcvhwm = 0
        self._authenticator = admit_only(self._context, spawn.callers)
        sockets = [self._context.socket(kind) for kind in (zmq.PULL, zmq.PUSH, zmq.DEALER)]
        self.inbox, self._outbox, self.to_store = sockets
        self._outbox.sndtimeo = 1000 * CONNECT_TIMEOUT
        identity = Identity()
        ports = (identity.listen(socket, spawn.host) for socket in sockets)
        self.address = m.WorkerAddress(spawn.host, identity.key, *ports)

    def send(self, receiver: str, message: m.Message) -> None:
        frame = codec.encode(message)
        with self._lock:
            try:
                self._outbox.send(frame)
            except zmq.Again:
                where = tcp_url(self.address.host, self.address.outbox)
                cause = f"the {receiver} is not connected to {self.name} at {where}"
                self._fail(MinivllmError(f"{cause}; a firewall may be in the way"))

    def receive_waiting(self) -> Iterator[m.Message]:
        return map(codec.decode, map(without_stamp, waiting_frames(self.inbox)))

    def mend(self) -> None:
        """Do nothing: these sockets have no files."""

    def close(self, linger: float = 0.2) -> None:
        self._authenticator.stop()
        self._context.destroy(int(1000 * linger))


class SchedulerEnd(Transport):
    """A `Transport` that connects to each worker as it is spawned, unknown to the stage."""

    def __init__(self, folder: RunFolder, name: str, restarts: int = 0) -> None:
        super().__init__(folder, name, restarts)
        self._identity = Identity()
        self._addresses: dict[str, m.WorkerAddress] = {}

    def send(self, receiver: str, message: m.Message) -> None:
        if isinstance(message, m.Spawn):
            message = replace(message, callers=[self._identity.key])
        if receiver in m.STAGES or receiver in self._addresses:
            try:
                super().send(receiver, message)
            except zmq.Again:  # the connection broke; the silent worker will be replaced
                self._disconnect(receiver)
        if isinstance(message, m.HangUp):
            self._disconnect(receiver)

    def receive_waiting(self) -> Iterator[m.Message]:
        for frame in self._current_frames():
            match message := codec.decode(frame):
                case m.Spawned(child, _, m.WorkerAddress() as address):
                    self._connect(child, address)
                case m.Exited(child):
                    self._disconnect(child)
                case _ if isinstance(message, m.FromWorker | m.WorkerReady):
                    # No tap can reach the worker, and its clock may differ from ours.
                    kind = codec.WIRE_NAMES[type(message)]
                    with self._lock:
                        self._publisher.publish(
                            time.time(), message.worker, self.name, kind, bytes(frame)
                        )
            yield message

    def _connect(self, worker: str, address: m.WorkerAddress) -> None:
        self._addresses[worker] = address
        outbox = self._open(worker)
        outbox.sndtimeo = 0
        self._identity.connect(outbox, address.host, address.inbox, address.key)
        self._identity.connect(self.inbox, address.host, address.outbox, address.key)

    def _disconnect(self, worker: str) -> None:
        if address := self._addresses.pop(worker, None):
            super().send(worker, m.HangUp())
            with contextlib.suppress(zmq.ZMQError):  # the connection has broken already
                self.inbox.disconnect(tcp_url(address.host, address.outbox))
