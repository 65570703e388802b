"""Requests that wait in the queue: signs of life, admission, and responses in the background."""

import asyncio
import contextlib
import json

import pytest

from minivllm.errors import RequestError
from minivllm.frontend.http import responses
from minivllm.wire import messages as m
from tests.support.engine import ready_gateway, request
from tests.support.frontend import ScriptedFrontend
from tests.support.server import events

ASK = {
    "messages": [{"role": "user", "content": "a"}],
    "input": "a",
    "max_tokens": 3,
    "stream": True,
}
SIGNS_OF_LIFE = {
    "/v1/chat/completions": b": waiting\n\n",
    "/v1/responses": b"event: response.in_progress\n",
    "/v1/messages": b"event: ping\n",
    "/api/chat": b'"content":""},"done":false}\n',
}


@pytest.fixture
def frontend(monkeypatch):
    monkeypatch.setattr(responses, "KEEP_ALIVE", 0.002)
    frontend = ScriptedFrontend()
    frontend.open.clear()
    return frontend


async def until_seen(sent, sign, times):
    assert (await sent.get())["status"] == 200
    seen = b""
    while seen.count(sign) < times:
        seen += (await sent.get())["body"]


@pytest.mark.parametrize("path", SIGNS_OF_LIFE)
def test_a_stream_in_a_patient_queue_gets_signs_of_life(frontend, path):
    async def wait():
        call = frontend.call("POST", path, json.dumps(ASK).encode(), sent := asyncio.Queue())
        task = asyncio.create_task(call)
        await until_seen(sent, SIGNS_OF_LIFE[path], 3)
        frontend.open.set()
        return (await task)[2]

    assert b'"c"' in asyncio.run(wait())


@pytest.mark.parametrize(
    ("path", "last"),
    [
        ("/v1/responses", b"event: response.failed\n"),
        ("/v1/messages", b"event: error\n"),
        ("/api/chat", b'{"error":"too late"}\n'),
    ],
)
@pytest.mark.parametrize("limited", [False, True])
def test_under_the_operators_limit_a_refusal_stays_a_status(frontend, path, last, limited):
    async def wait():
        frontend.gateway.handle(m.Stats(True, {}, queue_limited=limited))
        call = frontend.call("POST", path, json.dumps(ASK).encode(), sent)
        task = asyncio.create_task(call)
        await (asyncio.sleep(0.05) if limited else until_seen(sent, SIGNS_OF_LIFE[path], 1))
        failure = m.RequestFailed(frontend.requests["a"].id, "too late", "queue_timeout", None, 408)
        frontend.gateway.handle(failure)
        return await task

    sent = asyncio.Queue()
    status, _, body = asyncio.run(wait())
    if limited:
        assert status == 408 and (b"x-should-retry", b"false") in sent.get_nowait()["headers"]
    else:
        assert status == 200 and last in body and b"too late" in body


@pytest.mark.parametrize("how", [("POST", "/cancel"), ("DELETE", "")], ids=["cancel", "delete"])
def test_stopping_a_background_response_frees_its_work_and_ends_its_streams(frontend, how):
    async def stop():
        queued = json.loads((await frontend.post("/v1/responses", input="a", background=True))[2])
        path = f"/v1/responses/{queued['id']}"
        follow = frontend.call("GET", f"{path}?stream=true", sent=(sent := asyncio.Queue()))
        task = asyncio.create_task(follow)
        await until_seen(sent, SIGNS_OF_LIFE["/v1/responses"], 2)
        status, _, body = await frontend.post("/v1/responses", previous_response_id=queued["id"])
        assert (queued["status"], status) == ("queued", 400) and b"has not ended" in body
        assert (await frontend.call(how[0], path + how[1]))[0] == 200
        return list(events((await task)[2].splitlines())), await frontend.call("GET", path)

    stream, (status, _, body) = asyncio.run(stop())
    assert [event["sequence_number"] for event in stream] == list(range(len(stream)))
    assert stream[-1]["response"]["status"] == "cancelled"
    assert status == 404 if how[0] == "DELETE" else json.loads(body) == stream[-1]["response"]
    assert (len(frontend.aborts), frontend.gateway.replies) == (1, {})


def test_one_large_request_leaves_room_for_others():
    gateway = ready_gateway(queue_high=100)
    large = [request(name, "a") for name in "abcd"]
    for each in large:
        each.prompts *= 1000
    with gateway.exchange(large[0]), gateway.exchange(large[1]), gateway.exchange(large[2]):
        gateway.handle(m.Deltas({f"a/{index}": 1 for index in range(990)}, []))
        assert gateway.admission.depth == 10 + 25 + 25
    gateway = ready_gateway(queue_high=100)
    with contextlib.ExitStack() as stack:
        for each in large:
            stack.enter_context(gateway.exchange(each))
        with pytest.raises(RequestError, match="overloaded"):
            stack.enter_context(gateway.exchange(request("e", "a")))
    assert gateway.admission.depth == 0
