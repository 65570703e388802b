"""The limits on connections and uploads, on real sockets before a scripted ring."""

import asyncio
import contextlib
import gc
import json
import socket
import ssl
import subprocess
import weakref

import pytest
import uvloop

from minivllm.api.dialects import native
from minivllm.frontend import limits
from minivllm.frontend.http.app import create_app
from minivllm.frontend.http.server import HttpServer
from minivllm.settings import Settings
from minivllm.wire import messages as m
from tests.support.frontend import ScriptedFrontend

pytestmark = pytest.mark.usefixtures("no_logs")
HEALTH = b"GET /health HTTP/1.1\r\n\r\n"


def post(size, path="/generate"):
    return b"POST %b HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % (path.encode(), size)


def request(size=0, path="/generate", **fields):
    body = json.dumps(fields or {"prompt": "a"}).encode().ljust(size)
    return post(len(body), path) + body


class Peer:
    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer

    async def reply(self):
        """Return the status, and the error's message if there is one."""
        head = (await self.reader.readuntil(b"\r\n\r\n")).decode()
        size = int(head.partition("content-length: ")[2].split()[0])
        self.json = json.loads(await self.reader.readexactly(size))
        return int(head.split()[1]), (self.json.get("error") or {}).get("message")

    async def ask(self, data):
        self.writer.write(data)
        return (await self.reply())[0]

    async def closed(self):
        with contextlib.suppress(ConnectionError):
            return await self.reader.read() == b""
        return True


def serving(scenario, **settings):
    """Run `scenario(frontend, connect)`. Afterwards nothing may be held."""

    async def run():
        frontend = ScriptedFrontend(**settings)
        app = create_app(frontend.gateway, frontend.settings, True, "admin")
        server, peers = HttpServer(app, frontend.settings, 1), []
        listener = socket.create_server(("127.0.0.1", 0))
        task = asyncio.create_task(server.serve([listener]))
        asyncio.get_running_loop().set_exception_handler(lambda _, about: faults.append(about))

        async def connect(data=b"", tls=None):
            peers.append(Peer(*await asyncio.open_connection(*listener.getsockname(), ssl=tls)))
            peers[-1].writer.write(data)
            return peers[-1]

        async with asyncio.timeout(30):  # only so that a broken run ends
            await scenario(frontend, connect)
            for peer in peers:
                peer.writer.transport.abort()
            await until(lambda: not server._connections.open and not frontend.gateway.intake.held)
            server.should_exit = True
            await task

    faults = []
    uvloop.run(run())
    assert not faults


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(limits, "HEAD_TIMEOUT", 0.5)
    monkeypatch.setattr(limits, "BODY_TIMEOUT", 0.5)


@pytest.mark.parametrize("park_after", [0.05, 60])
def test_whatever_stalls_is_closed_but_a_slow_reply_and_a_kept_connection_are_not(
    impatient, monkeypatch, park_after
):
    monkeypatch.setattr("minivllm.frontend.http.server.PARK_AFTER", park_after)

    async def scenario(frontend, connect):
        kept = await connect()
        assert await kept.ask(request()) == 200
        frontend.open.clear()
        waiting = await connect(request())
        silent, head = await connect(), await connect(HEALTH[:-2])
        body = await connect(post(100, "/v1/messages") + b"{")
        refused = await connect(post(10**9))
        assert await head.reply() == (408, "the request's head did not come within 0.5 s")
        assert await body.reply() == (408, "more of the body did not come within 0.5 s")
        assert body.json["type"] == "error"  # Anthropic's shape
        assert (await refused.reply())[0] == 413
        for peer in (silent, head, body, refused):
            assert await peer.closed()
        frontend.open.set()
        assert (await waiting.reply())[0] == await kept.ask(request()) == 200

    serving(scenario)


@pytest.mark.parametrize(
    ("start", "cause"), [(b"GET / HTTP/1.1\r\nA: ", "head"), (post(9999), "the whole body")]
)
def test_a_trickle_gains_no_time(monkeypatch, start, cause):
    monkeypatch.setattr(limits, "HEAD_TIMEOUT", 0.3)
    monkeypatch.setattr(limits, "UPLOAD_TIMEOUT", 0.3)

    async def scenario(_, connect):
        peer = await connect(start)
        reply = asyncio.create_task(peer.reply())
        while not reply.done():
            peer.writer.write(b"a")
            await asyncio.wait([reply], timeout=0.07)
        assert reply.result()[0] == 408 and cause in reply.result()[1]

    serving(scenario)


@pytest.mark.parametrize("start", [b"", HEALTH, HEALTH[:9]], ids=["silent", "kept", "head"])
def test_idle_connections_give_way_and_open_requests_do_not(start):
    async def scenario(frontend, connect):
        frontend.open.clear()
        waiting = await connect(request())
        await until(lambda: frontend.requests)
        idle = [await connect(start) for _ in range(24)]
        assert await (await connect()).ask(HEALTH) == 200
        with contextlib.suppress(ConnectionError):
            await idle[0].reader.read()  # it returns only at the end of the connection
        frontend.open.set()
        assert (await waiting.reply())[0] == 200

    serving(scenario, max_connections=16)


def test_past_the_limit_a_request_gets_503_and_health_still_answers():
    async def scenario(frontend, connect):
        frontend.open.clear()
        waiting = [await connect(request()) for _ in range(15)]
        await until(lambda: len(frontend.gateway.replies) == 15)
        status, message = await (late := await connect(request())).reply()
        assert status == 503 and "limit of 16 connections" in message
        assert await late.ask(HEALTH) == 200
        frontend.open.set()
        assert {(await peer.reply())[0] for peer in waiting} == {200}
        assert await late.ask(request()) == 200

    serving(scenario, max_connections=16)


def test_the_limit_leaves_files_for_the_ring(monkeypatch):
    monkeypatch.setattr(limits.resource, "getrlimit", lambda _: (1024, 1024))
    assert limits.http_connections(Settings()) == 896
    assert limits.http_connections(both := Settings(grpc_port=1)) == 672
    assert limits.grpc_connections(both) == 224


CHUNKED = b"POST /generate HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"GET /health HTTP/1.1\r\nCookie: " + b"a" * 60_000 + b"\r\n\r\n", 200),
        (b"GET /health HTTP/1.1\r\nCookie: " + b"a" * 66_000 + b"\r\n\r\n", 431),
        (b"GET /" + b"a" * 66_000, 431),
        (b"GET /health HTTP/1.1\r\n" + b"a: b\r\n" * 258, 431),
        (CHUNKED + b"0\r\nA: " + b"a" * 400_000, 431),
        (
            CHUNKED
            + b"".join(b"1\r\n%c\r\n" % c for c in b'{"prompt":"a"}' + b" " * 99_999)
            + b"0\r\n\r\n",
            200,
        ),
        (b"\x16\x03\x01", 400),
    ],
    ids=["long", "too long", "unfinished", "many", "trailer", "tiny chunks", "not HTTP"],
)
def test_the_limits_on_a_head(data, status):
    async def scenario(_, connect):
        peer = await connect()
        reply = asyncio.create_task(peer.reply())
        for at in range(0, len(data), 70_000):  # a reset must not overtake the answer
            if not reply.done():
                peer.writer.write(data[at : at + 70_000])
                await asyncio.wait([reply], timeout=0.03)
        assert (await reply)[0] == status

    serving(scenario)


def test_a_pipeline_is_answered_but_cannot_grow_for_ever():
    async def scenario(_, connect):
        peer = await connect(request() * 20)
        assert [(await peer.reply())[0] for _ in range(20)] == [200] * 20
        assert await (await connect(HEALTH * 100)).closed()

    serving(scenario)


def test_stalled_uploads_give_their_memory_to_requests_that_arrive():
    async def scenario(frontend, connect):
        intake = frontend.gateway.intake
        stalled = []
        for _ in range(8):
            stalled.append(await connect(post(2_000_000) + b" " * 1_000_000))
            await stalled[-1].writer.drain()
            await asyncio.sleep(0.05)
            assert intake.held <= intake.capacity
        status, message = await stalled[0].reply()
        assert status == 503 and "request_memory_mb of 4" in message
        assert await (await connect()).ask(request(3_000_000)) == 200

    serving(scenario, request_memory_mb=4)


@pytest.mark.parametrize("background", [False, True])
def test_open_requests_hold_their_memory_and_large_ones_leave_room(background):
    async def scenario(frontend, connect):
        frontend.open.clear()
        first = await connect(request(2_500_000, "/v1/responses", input="a", background=background))
        await until(lambda: frontend.requests)
        assert await (await connect()).ask(request(1_100_000)) == 503
        others = [await connect(request(size)) for size in (900_000, 0)]
        await until(lambda: len(frontend.gateway.replies) == 3)
        frontend.open.set()
        assert {(await peer.reply())[0] for peer in (first, *others)} == {200}

    serving(scenario, request_memory_mb=4)


@pytest.mark.parametrize("end", ["served", "refused", "left", "invalid"])
def test_a_request_is_freed_without_the_garbage_collector(monkeypatch, end):
    bodies = []
    check = native.Generate.body_type.check.__func__

    def watched(kind, fields):
        bodies.append(weakref.ref(body := check(kind, fields)))
        return body

    async def scenario(frontend, connect):
        frontend.open.clear()
        peer = await connect(request(99_999, prompt="a", model="other" * (end == "invalid")))
        await until(lambda: frontend.requests or (end == "invalid" and bodies))
        if end == "refused":
            frontend.gateway.handle(m.RequestFailed(frontend.requests["a"].id, "no", "no", None))
        if end == "left":
            peer.writer.close()
            await until(lambda: not frontend.gateway.replies)
        else:
            frontend.open.set()
            await peer.reply()
        await asyncio.wait_for(until(lambda: bodies[0]() is None), 5)

    monkeypatch.setattr(native.Generate.body_type, "check", classmethod(watched))
    gc.disable()
    try:
        serving(scenario)
    finally:
        gc.enable()


def test_a_tls_handshake_has_a_limit_too(tmp_path, impatient):
    pem = tmp_path / "server.pem"
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-subj", "/CN=a"]
    command = ["openssl", "req", "-x509", *key, "-keyout", "-", "-out", "-"]
    pem.write_bytes(subprocess.run(command, check=True, capture_output=True).stdout)
    context = ssl.create_default_context(cafile=pem)
    context.check_hostname = False

    async def scenario(_, connect):
        stalled = [await connect(start) for start in (b"", b"\x16\x03\x01", HEALTH)]
        stalled.append(await connect(tls=context))
        assert await (await connect(tls=context)).ask(request(500_000)) == 200
        for peer in stalled:
            with contextlib.suppress(ConnectionError):
                assert b"HTTP" not in await peer.reader.read()

    serving(scenario, tls_cert=pem)
