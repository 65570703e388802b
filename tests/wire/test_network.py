"""The link to a worker on another machine, over real tcp sockets on loopback."""

import contextlib
import socket
import threading

import pytest
import zmq

from minivllm.wire import codec, network
from minivllm.wire import messages as m
from minivllm.wire.folder import RunFolder
from minivllm.wire.network import Identity, tcp_url
from minivllm.wire.transport import Transport
from minivllm.worker.snapshots.store import FolderStore, RemoteStore, open_on
from tests.support.server import eventually, free_port

HOST = "127.0.0.1"
WORKER = "worker-0.1"
BEAT = m.Heartbeat(WORKER, 1)
DISCARD = m.Discard("from the scheduler")
MANIFEST = m.Manifest(1, "model", [], [], "", "", {}, 1, 1, [], [], {}, {}, {}, [])


class Link:
    """The test plays the executor."""

    def __init__(self, cleanup):
        self.failures = []
        self.identity = Identity()
        folder = RunFolder(free_port())
        for name in (m.SCHEDULER, m.EXECUTOR):
            cleanup.enter_context(folder.claim(name))
        self.scheduler = network.SchedulerEnd(folder, m.SCHEDULER)
        self.executor = Transport(folder, m.EXECUTOR)
        self.context = zmq.Context()
        limits = m.BatchLimits(None, None)
        self.scheduler.send(m.EXECUTOR, m.Spawn(WORKER, 0, MANIFEST, 1, limits, None, host=HOST))
        [spawn] = eventually(lambda: list(self.executor.receive_waiting()))
        spawn.callers.append(self.identity.key)
        self.worker = network.WorkerEnd(spawn, self.failures.append)
        self.address = self.worker.address
        self.context.linger = 0
        cleanup.callback(self.context.destroy, 0)
        for end in (self.scheduler, self.executor, self.worker):
            cleanup.callback(end.close, 0)

    def announce(self):
        self.executor.send(m.SCHEDULER, m.Spawned(WORKER, 1, self.address))
        assert len(self.at_scheduler()) == 1

    def at_scheduler(self):
        return eventually(lambda: list(self.scheduler.receive_waiting()))

    def at_worker(self):
        return eventually(lambda: list(self.worker.receive_waiting()))


@pytest.fixture
def link():
    with contextlib.ExitStack() as cleanup:
        yield Link(cleanup)


@pytest.mark.parametrize("stranger", ["has no key", "knows the worker's public key"])
def test_a_stranger_gets_nothing_in_or_out(link, stranger):
    address = link.address
    sockets = []
    for kind, port in (
        (zmq.PUSH, address.inbox),
        (zmq.PULL, address.outbox),
        (zmq.DEALER, address.store),
    ):
        sockets.append(own := link.context.socket(kind))
        monitor = own.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
        if stranger == "has no key":
            own.connect(tcp_url(HOST, port))
        else:
            Identity().connect(own, HOST, port, address.key)
        with contextlib.suppress(zmq.Again, zmq.ZMQError):
            own.send(codec.encode(m.Discard("from a stranger")), zmq.NOBLOCK)
        assert monitor.poll(30_000)
        assert int.from_bytes(monitor.recv()[:2], "little") == zmq.EVENT_DISCONNECTED
        own.disable_monitor()
    link.announce()
    link.scheduler.send(WORKER, DISCARD)
    assert link.at_worker() == [DISCARD]
    for _ in range(4):  # a second listener would get every other one
        link.worker.send(m.SCHEDULER, BEAT)
        assert link.at_scheduler() == [BEAT]
    assert not any(own.poll(0) for own in (*sockets[1:], link.worker.to_store))


class Relay:
    """A plain tcp hop, which sees the bytes and can break the connection."""

    def __init__(self, port):
        self.seen = b""
        self.listener = socket.create_server((HOST, 0))
        self.port = self.listener.getsockname()[1]
        self.far = socket.create_connection((HOST, port))

    def open(self):
        self.near = self.listener.accept()[0]
        for pair in ((self.near, self.far), (self.far, self.near)):
            threading.Thread(target=self._copy, args=pair, daemon=True).start()

    def _copy(self, source, target):
        with contextlib.suppress(OSError), source:
            while data := source.recv(1 << 16):
                self.seen += data
                target.sendall(data)


def test_the_bytes_are_encrypted_and_a_broken_connection_is_never_resumed(link):
    link.address.inbox = (relay := Relay(link.address.inbox)).port
    link.announce()
    relay.open()
    link.scheduler.send(WORKER, DISCARD)
    assert link.at_worker() == [DISCARD] and b"CURVE" in relay.seen and b"Discard" not in relay.seen
    relay.near.shutdown(socket.SHUT_RDWR)
    link.worker._outbox.sndtimeo = 10

    def worker_failures():
        link.scheduler.send(WORKER, DISCARD)
        list(link.scheduler.receive_waiting())
        link.worker.send(m.SCHEDULER, BEAT)
        return link.failures

    assert "the scheduler is not connected to worker-0.1" in str(eventually(worker_failures)[0])
    with relay.listener, pytest.raises(BlockingIOError):
        relay.listener.setblocking(False)
        relay.listener.accept()


def test_a_remote_store_is_the_servers_folder_and_nothing_else(link, tmp_path):
    store = RemoteStore(link.worker.to_store)
    own = link.context.socket(zmq.REP)
    link.identity.connect(own, HOST, link.address.store, link.address.key)
    link.worker.to_store.rcvtimeo = 1
    with pytest.raises(TimeoutError):
        store("size", "late.kv")
    link.worker.to_store.rcvtimeo = 30_000
    done = threading.Event()

    def serve():
        while not done.is_set():
            if own.poll(10):
                own.send(FolderStore(tmp_path).answer(own.recv()))

    (server := threading.Thread(target=serve)).start()
    try:
        content = bytes(range(256)) * 9000
        store("begin", "a.partial")
        store("append", "a.partial", content)
        store("publish", "a.partial", "a.kv")
        assert (
            open_on(store, "a.kv").read() == (tmp_path / "snapshots/a.kv").read_bytes() == content
        )
        with pytest.raises(FileNotFoundError):
            store("append", "absent.partial", b"")
        with pytest.raises(OSError, match="Not a snapshot's name"):
            store("publish", "a.kv", "../a.kv")
    finally:
        done.set()
        server.join()
