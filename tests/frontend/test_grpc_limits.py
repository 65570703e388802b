"""gRPC's limits, retries and large replies, before a scripted ring."""

import array
import asyncio
import json

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass

from minivllm.api.parsing import MAX_IDS, MAX_VALUES
from minivllm.frontend import limits
from minivllm.frontend.grpc import convert, messages
from minivllm.frontend.grpc.server import GrpcServer
from minivllm.wire import messages as m
from tests.support.frontend import ScriptedFrontend
from tests.support.server import free_port

pytestmark = pytest.mark.usefixtures("no_logs")
SERVICE = convert.load_service()
Code = grpc.StatusCode
BACKOFF = {"initialBackoff": "0.01s", "maxBackoff": "0.01s", "backoffMultiplier": 1}
RETRY = {"maxAttempts": 3, "retryableStatusCodes": ["UNAVAILABLE"], **BACKOFF}


def serving(scenario, **settings):
    async def run():
        frontend = ScriptedFrontend(grpc_port=(port := free_port()), **settings)
        await (server := GrpcServer(frontend.gateway, frontend.settings, port)).start()
        config = {"methodConfig": [{"name": [{}], "retryPolicy": RETRY}]}
        options = [("grpc.service_config", json.dumps(config))]
        try:
            async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", options) as channel:
                await asyncio.wait_for(scenario(frontend, channel), 30)
        finally:
            await server.stop(0)
        assert not frontend.gateway.intake.held

    asyncio.run(run())


async def call(channel, name, data=None, **fields):
    method = SERVICE.methods_by_name[name]
    parse = GetMessageClass(method.output_type).FromString
    stub = channel.unary_stream(f"/{SERVICE.full_name}/{name}", None, parse)
    data = data or GetMessageClass(method.input_type)(**fields).SerializeToString()
    return [reply async for reply in stub(data)]


def answer_with(frontend, make):
    """Have the ring answer each request with the message `make(request)`."""

    def on_message(_, request):
        if isinstance(request, m.Request):
            asyncio.get_running_loop().call_soon(frontend.gateway.handle, make(request))

    gateway = frontend.gateway
    for each in (gateway, *vars(gateway).values()):
        for name in {"send", "_send"} & set(getattr(each, "__dict__", ())):
            setattr(each, name, on_message)


@pytest.mark.parametrize("name", ["Generate", "GenerateStream"])
def test_a_refusal_leaves_the_client_free_to_retry(name):
    async def scenario(frontend, channel):
        answer_with(frontend, lambda r: m.RequestFailed(r.id, "later", "no_worker", None, 503))
        with pytest.raises(grpc.RpcError) as caught:
            await call(channel, name, prompt=["a"])
        assert caught.value.code() == Code.UNAVAILABLE
        assert caught.value.trailing_metadata()["x-request-id"]
        assert frontend.gateway.outcomes.errors["no_worker"] == 3

    serving(scenario)


def test_streams_carry_more_than_a_client_takes_in_one_message():
    logprobs = [m.Logprob(1, b"token", -1.0, [(2, b"a long token", -2.0)] * 20, 0)] * 8000

    def make(request):
        ids = [f"{request.id}/{index}" for index in range(request.choices)]
        finish = m.FinishInfo("length", 1, 0, 0)
        deltas = [m.OutputDelta(ids[0], None, "é" * 300_000, finish, logprobs)]
        if request.pooling:
            vectors = (array.array("f", [index] * 8192).tobytes() for index in range(len(ids)))
            pairs = zip(ids, vectors, strict=True)
            deltas = [m.OutputDelta(each, None, "", finish, embedding=v) for each, v in pairs]
        return m.Deltas(dict.fromkeys(ids, 1), deltas)

    async def scenario(frontend, channel):
        answer_with(frontend, make)
        replies = await call(channel, "EmbedStream", input=["a"] * 130)
        found = [(each.index, each.values[-1]) for reply in replies for each in reply.embeddings]
        assert found == [(i, i) for i in range(130)] and replies[-1].usage.prompt_tokens == 130
        events = await call(channel, "GenerateStream", prompt=["a"], echo=True)
        assert sum(len(event.choice.logprobs) for event in events) == 8000
        assert "".join(event.choice.text for event in events) == "é" * 300_000
        assert [e.choice.finish_reason for e in events] == [""] * (len(events) - 1) + ["length"]
        assert min(sum(each.ByteSize() for each in both) for both in (replies, events)) > 4 << 20

    serving(scenario)


def test_a_message_has_the_limits_of_a_body():
    async def scenario(frontend, channel):
        for name, data, fields, code in [
            ("Chat", b"\x12\x00" * (MAX_VALUES + 1), {}, Code.RESOURCE_EXHAUSTED),
            (
                "Embed",
                None,
                {"input_ids": [{"ids": [1] * (MAX_IDS + MAX_VALUES)}]},
                Code.RESOURCE_EXHAUSTED,
            ),
            ("Chat", b"\xff" * 100_000, {}, Code.INVALID_ARGUMENT),
            ("Chat", b"\xff", {}, Code.INVALID_ARGUMENT),
        ]:
            with pytest.raises(grpc.RpcError) as caught:
                await call(channel, name, data, **fields)
            assert caught.value.code() == code
        turns = [{"role": "user", "content": "a" * 100}] * 1000
        [reply] = await call(channel, "Chat", messages=turns, options={"top_p": 1, "seed": -1})
        assert reply.choices[0].text == "abc"

    serving(scenario)


@pytest.mark.parametrize("path", [f"/{SERVICE.full_name}/Generate", "/grpc.health.v1.Health/Check"])
def test_calls_whose_message_never_comes_are_few_and_end(monkeypatch, path):
    monkeypatch.setattr(messages, "PROMPT_ARRIVAL", 0.05)
    monkeypatch.setattr(limits, "MESSAGE_TIMEOUT", 0.5)
    monkeypatch.setitem(RETRY, "retryableStatusCodes", ["ABORTED"])

    async def scenario(frontend, channel):
        calls = [channel.stream_unary(path)() for _ in range(5)]
        codes = [(await each.code()).name for each in calls]
        assert sorted(codes) == ["DEADLINE_EXCEEDED"] * 3 + ["UNAVAILABLE"] * 2

    serving(scenario, request_memory_mb=32)


def test_silent_connections_are_limited_and_closed(monkeypatch):
    monkeypatch.setattr(limits, "GRPC_HANDSHAKE_TIMEOUT", 0.5)

    async def scenario(frontend, channel):
        address = ("127.0.0.1", frontend.settings.grpc_port)
        peers = [await asyncio.open_connection(*address) for _ in range(10)]
        greetings = [await reader.read() for reader, _ in peers]
        assert sum(map(bool, greetings)) <= 4
        assert await call(channel, "Generate", prompt=["a"])
        for _, writer in peers:
            writer.close()

    serving(scenario, max_connections=16)
