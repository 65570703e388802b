"""Named keys and several models, in the frontend alone."""

import asyncio
import json

import pytest

from minivllm.wire import messages as m
from tests.support.frontend import ScriptedFrontend

pytestmark = pytest.mark.usefixtures("no_logs")
ROUTES = ["/generate", "/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat"]
ASK = {"messages": [{"role": "user", "content": "a"}], "input": "a", "prompt": "a", "max_tokens": 3}


def run(test):
    """Run a coroutine as a test."""
    return lambda: asyncio.run(test())


def keyed(ann={}, **settings):  # noqa: B006
    keys = {"ann": {"key": "A", **ann}, "bob": {"key": "B"}}
    return ScriptedFrontend(model="main", keys=keys, **settings)


async def read(frontend, path, key):
    return json.loads((await frontend.call("GET", path, key=key))[2])


async def queue(frontend, key, count=1, **fields):
    """Start requests, which stay open until `frontend.open` is set."""
    frontend.open.clear()
    posts = [frontend.post("/generate", key, **{"prompt": "a"} | fields) for _ in range(count)]
    tasks = list(map(asyncio.create_task, posts))
    for _ in range(10):
        await asyncio.sleep(0)
    return tasks


@run
async def test_max_requests_gives_429_on_every_api_and_only_to_its_key():
    frontend = keyed({"max_requests": 2})
    waiting = await queue(frontend, "A", 2) + await queue(frontend, "B", 3)
    for route in ROUTES:
        status, _, body = await frontend.post(route, "A", **ASK)
        assert (status, frontend.headers[b"retry-after"]) == (429, b"1")
        assert b"max_requests of 2" in body
        assert (b'"rate_limit_error"' in body) == (route == "/v1/messages")
    frontend.open.set()
    assert [status for status, *_ in await asyncio.gather(*waiting)] == [200] * 5
    assert (await frontend.post("/generate", "A", prompt="a"))[0] == 200


@run
async def test_tokens_per_minute_says_how_long_to_wait():
    frontend, now = keyed({"tokens_per_minute": 6}), 1000.0
    frontend.gateway.clock = lambda: now

    async def ask():  # 1 token in, and 3 out
        return (await frontend.post("/generate", "A", prompt="a"))[0]

    assert [await ask() for _ in range(3)] == [200, 200, 429]
    assert frontend.headers[b"retry-after"] == b"21"
    now += 19
    assert await ask() == 429
    now += 2
    assert await ask() == 200


@run
async def test_a_key_sets_the_caller_and_the_priority():
    frontend = keyed({"priority": "Normal"})
    for prompt, key, asked in [("a", "A", "high"), ("b", "A", "low"), ("c", "B", "high")]:
        await frontend.post("/generate", key, prompt=prompt, priority=asked)
    seen = [(each.caller, each.priority) for each in frontend.requests.values()]
    assert seen == [("ann", m.NORMAL), ("ann", m.LOW), ("bob", m.HIGH)]


@run
async def test_a_full_queue_refuses_the_key_that_filled_it_and_not_another():
    frontend = keyed(queue_high=8)
    tasks = await queue(frontend, "A", 10) + await queue(frontend, "B", 4)
    frontend.open.set()
    statuses = [status for status, *_ in await asyncio.gather(*tasks)]
    assert statuses == [200] * 8 + [503] * 2 + [200] * 2 + [503] * 2


@run
async def test_a_key_sees_only_its_models_and_its_own_usage():
    frontend = keyed({"models": "sql"}, models="other", adapters="sql=/a,poems=/b")
    frontend.gateway.handle(m.Stats(True, {}, others={"other": m.Stats(False, {})}))
    assert [each["id"] for each in (await read(frontend, "/v1/models", "A"))["data"]] == ["sql"]
    assert len((await read(frontend, "/api/tags", "B"))["models"]) == 4
    assert "models" not in await read(frontend, "/server/stats", "A")
    assert (await read(frontend, "/server/stats", "B"))["models"] == {"other": {"loaded": False}}
    for model in ("main", "other", "poems"):
        status, _, body = await frontend.post("/generate", "A", prompt="a", model=model)
        assert status == 404 and b"use 'sql'\"" in body
    await frontend.post("/generate", "A", prompt="a")
    assert frontend.requests["a"].adapter == "sql"
    own = (await frontend.call("GET", "/metrics", key="A"))[2]
    every = (await frontend.call("GET", "/admin/metrics", key="admin"))[2]
    assert b'key_generation_tokens_total{key="ann"} 3.0' in own
    assert b"bob" not in own and b'"other"' not in own and b"bob" in every


@run
async def test_a_stored_response_is_private_to_its_key():
    frontend = keyed()
    made = json.loads((await frontend.post("/v1/responses", "A", input="a"))[2])
    for key, status in (("A", 200), ("B", 404), ("", 401)):
        assert (await frontend.call("GET", f"/v1/responses/{made['id']}", key=key))[0] == status


@run
async def test_keys_change_live_and_open_requests_go_on():
    frontend = keyed()

    async def put(keys):
        body = json.dumps({"keys": keys}).encode()
        status, _, reply = await frontend.call("PUT", "/admin/keys", body, key="admin")
        assert b"s3cret" not in reply
        return status, json.loads(reply)

    waiting = await queue(frontend, "A") + await queue(frontend, "B")
    for bad in ({"ann": {"key": "s3cret", "models": ["none"]}}, {"ann": "s3cret x"}, ["s3cret"]):
        assert (await put(bad))[0] == 400
    status, reply = await put({"ann": {"key": "s3cret", "max_requests": 5}})
    assert (status, reply["keys"]["ann"]["open_requests"], len(reply["keys"])) == (200, 1, 1)
    frontend.open.set()
    assert [status for status, *_ in await asyncio.gather(*waiting)] == [200, 200]
    for key, status in (("A", 401), ("B", 401), ("s3cret", 200)):
        assert (await frontend.post("/generate", key, prompt="a"))[0] == status
    await put({})
    assert (await frontend.post("/generate", prompt="a"))[0] == 401


@run
async def test_requests_wait_for_one_first_load_and_share_its_failure():
    frontend = ScriptedFrontend(models="other")
    gone, *waiting = await queue(frontend, "", 3, model="OTHER:latest")
    gone.cancel()
    [opening] = frontend.changes
    frontend.gateway.handle(m.RequestFailed(opening.id, "no room", "load_failed", "model", 503))
    assert [status for status, *_ in await asyncio.gather(*waiting)] == [503, 503]
    assert not frontend.requests and not frontend.aborts
    [again] = await queue(frontend, "", model="other")
    assert len(frontend.changes) == 2
    frontend.gateway.handle(m.Switch("a/b", 64, alias="other"))
    frontend.open.set()
    assert (await again)[0] == 200 and frontend.requests["a"].model == "other"
