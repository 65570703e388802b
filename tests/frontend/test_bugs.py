"""A bug that one request meets is that request's 500, and no other request notices."""

import asyncio
import json

import grpc
import pytest
import structlog
from google.protobuf.message_factory import GetMessageClass

from minivllm.api.bodies import CompletionBody
from minivllm.api.dialects import native, openai
from minivllm.frontend.grpc import convert
from minivllm.frontend.grpc.server import GrpcServer
from minivllm.wire.messages import Abort
from tests.support.frontend import ScriptedFrontend
from tests.support.server import events, free_port

MESSAGE = "internal error; see the log"
ERROR = {"message": MESSAGE, "type": "server_error", "code": "internal_error", "param": None}


class Panic(BaseException):
    """Like the exception that a panic in Rust raises."""


@pytest.fixture
def frontend():
    """After the test, one bug must have been logged and counted, and nothing may be left open."""
    frontend = ScriptedFrontend()
    with structlog.testing.capture_logs() as logs:
        yield frontend
    [logged] = [entry for entry in logs if entry.get("exc_info")]
    [summary] = [entry for entry in logs if entry.get("reason") == "internal_error"]
    assert logged["request_id"] == summary["request_id"]
    gateway = frontend.gateway
    assert +gateway.outcomes.errors == {"internal_error": 1}
    assert +gateway.outcomes.reasons == {"length": 1}
    assert (gateway.replies, gateway.admission.depth) == ({}, 0)


@pytest.fixture
def plant(monkeypatch):
    def plant(owner, name, fails, kind=KeyError):
        real = getattr(owner, name)

        def faulty(*arguments):
            if fails(*arguments):
                raise kind("secret")
            return real(*arguments)

        monkeypatch.setattr(owner, name, faulty)

    return plant


def beside_a_good_one(frontend, path, **fields):
    """Return the status and the body of the request with the prompt "bad"."""

    async def both():
        bad = frontend.post(path, prompt="bad", **fields)
        return await asyncio.gather(bad, frontend.post("/generate", prompt="good"))

    (status, _, body), good = asyncio.run(both())
    assert json.loads(good[2])["text"] == "abc"
    return status, body


@pytest.mark.parametrize("kind", [KeyError, Panic])
def test_while_parsing(frontend, plant, kind):
    plant(CompletionBody, "message", lambda body, _: body.prompt == ["bad"], kind)
    status, body = beside_a_good_one(frontend, "/generate")
    assert (status, json.loads(body)) == (500, {"error": ERROR})
    assert list(frontend.requests) == ["good"]


def test_while_sending_to_the_ring(frontend, plant):
    plant(
        frontend.gateway.models, "_send", lambda _, sent: getattr(sent, "prompts", None) == ["bad"]
    )
    status, body = beside_a_good_one(frontend, "/generate")
    assert (status, json.loads(body)) == (500, {"error": ERROR})


def test_while_writing_a_whole_reply(frontend, plant):
    plant(openai.Completions, "reply", lambda endpoint, _: endpoint.body.prompt == ["bad"])
    status, body = beside_a_good_one(frontend, "/v1/completions")
    assert (status, json.loads(body)) == (500, {"error": ERROR})


@pytest.mark.parametrize(
    ("path", "writer"), [("/v1/completions", openai.ChunkWriter), ("/generate", native.TokenWriter)]
)
def test_while_writing_a_stream(frontend, plant, path, writer):
    plant(writer, "delta", lambda *_: True)
    status, body = beside_a_good_one(frontend, path, stream=True)
    assert (status, list(events(body.splitlines()))) == (200, [{"error": ERROR}])
    assert frontend.aborts == [Abort(frontend.requests["bad"].id, [0])]


@pytest.mark.parametrize(
    ("method", "function", "fails"),
    [
        ("Generate", "to_body", lambda request: request.prompt == ["bad"]),
        ("Generate", "whole_reply", lambda _, endpoint, __: endpoint.body.prompt == ["bad"]),
        ("GenerateStream", "stream_events", lambda endpoint, *_: endpoint.body.prompt == ["bad"]),
    ],
)
def test_on_grpc(frontend, plant, method, function, fails):
    plant(convert, function, fails)
    service = convert.load_service()
    request_type = GetMessageClass(service.methods_by_name[method].input_type)

    async def call(channel, prompt):
        stub = channel.unary_stream(f"/{service.full_name}/{method}")
        return [reply async for reply in stub(request_type(prompt=[prompt]).SerializeToString())]

    async def both():
        server = GrpcServer(frontend.gateway, frontend.settings, port := free_port())
        await server.start()
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
            calls = call(channel, "bad"), call(channel, "good")
            results = await asyncio.gather(*calls, return_exceptions=True)
        await server.stop(0)
        return results

    bad, good = asyncio.run(both())
    assert (bad.code(), bad.details()) == (grpc.StatusCode.INTERNAL, MESSAGE)
    assert len(good) == (3 if method == "GenerateStream" else 1)
