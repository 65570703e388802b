"""Clients that leave, stall, or come by the thousand."""

import contextlib
import socket

import pytest

from minivllm.frontend import gateway as limits
from minivllm.wire import messages as m
from tests.support.engine import ready_gateway, request
from tests.support.server import Server, events, eventually

ENDLESS = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True}


def generated(server):
    stats = server.settled()
    assert stats["cache"]["active_blocks"] == stats["cache"]["active_tokens"] == 0
    return stats["totals"]["generated_tokens"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_work(server, stream):
    before = generated(server)
    with contextlib.closing(server.send("/generate", ENDLESS | {"stream": stream, "n": 3})):
        eventually(lambda: server.stats()["active_requests"])
    assert generated(server) - before < 1000


def test_a_stop_string_frees_its_work(server):
    before = generated(server)
    assert server.generate(**ENDLESS, temperature=0, stop=[" "])["tokens_generated"] < 20
    assert generated(server) - before < 100


def test_a_client_that_leaves_the_queue_never_starts(server):
    before = server.settled()["totals"]["prefill_tokens"]
    with contextlib.ExitStack() as batch:
        for _ in range(32):
            batch.enter_context(server.open("/generate", ENDLESS | {"stream": True}))
        with contextlib.closing(server.send("/generate", {"prompt": [9] * 500})):
            eventually(lambda: server.stats()["queue_depth"] == 1)
        eventually(lambda: server.stats()["queue_depth"] == 0)
    assert server.settled()["totals"]["prefill_tokens"] - before == 32


@pytest.fixture(scope="module")
def quick(tiny_llama):
    with Server("--model", tiny_llama, "--served-model-name", "m" * 2000) as running:
        yield running.wait_until_ready()


def test_a_client_that_stalls_holds_up_nobody_and_loses_nothing(quick):
    """The long model name makes this stream larger than the kernel's socket buffers."""
    body = {"prompt": "My", "max_tokens": 8000, "ignore_eos": True, "seed": 1}
    stalled = quick.send("/v1/completions", body | {"stream": True})
    stalled.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    text = quick.generate(**body)["text"]
    assert quick.stats()["open_replies"] == 1
    with contextlib.closing(stalled):
        *chunks, done = events(stalled.getresponse())
    assert (len(chunks), done) == (8000, "[DONE]")
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == text


def test_over_the_cap_only_a_stalled_client_is_ended(monkeypatch):
    monkeypatch.setattr(limits, "BUFFER_BYTES", 1000)
    sent, now = [], 0
    gateway = ready_gateway(lambda _, message: sent.append(message), lambda: now)
    read = []
    with (
        gateway.exchange(request("s", "a")) as stalled,
        gateway.exchange(request("r", "a")) as reading,
    ):
        gateway.handle(m.Deltas({"s/0": 1, "r/0": 1}, []))
        for now in range(100):  # noqa: B007
            gateway.handle(
                m.Deltas({}, [m.OutputDelta("s/0", 1, "x"), m.OutputDelta("r/0", 1, "y")])
            )
            read += [delta.text for _, delta in gateway.take(reading)]
        assert (stalled.error.code, stalled.deltas) == ("slow_client", [])
        assert (reading.error, read, sent[2:]) == (None, ["y"] * 100, [m.Abort("s", [0])])


def test_rounds_of_refusals_and_aborts_leave_nothing_behind(quick):
    def one_round():
        for _ in range(30):
            quick.call("/generate", {"prompt": "My dog " * 5000})
            quick.call("/generate", {"prompt": "My dog " * 300, "top_p": 7})
            quick.send("/generate", {"prompt": "My dog " * 300}).close()
            quick.open("/generate", {"prompt": "My dog " * 300, "stream": True}).close()
            quick.generate("My", stop=["a"], max_tokens=5)
            quick.call("/embeddings", {"input": ["My dog", "likes"]})
            quick.send(
                "/generate", {"prompt": "My", "response_format": {"type": "json_object"}}
            ).close()
        generated(quick)

    def descriptors():
        return sum(process.num_fds() for process in quick.descendants())

    one_round()
    before = descriptors()
    one_round()
    eventually(lambda: descriptors() <= before)


def test_many_fast_streams_each_get_every_token_as_its_own_event(tiny_llama):
    """With this many the frontend rests between writes, so that a write has several events."""
    ask = {"prompt": "a", "max_tokens": 60, "ignore_eos": True}
    with Server(f"--model={tiny_llama}", "--max-batch-size=100") as server:
        server.wait_until_ready()
        with contextlib.ExitStack() as stack:
            bodies = [ask | {"seed": seed % 2, "stream": True} for seed in range(100)]
            sent = [server.send("/v1/completions", body) for body in bodies]
            replies = [stack.enter_context(contextlib.closing(c)).getresponse() for c in sent]
            streams = [[e["choices"][0]["text"] for e in [*events(r)][:-1]] for r in replies]
        wholes = [server.generate(**ask, seed=seed)["text"] for seed in range(2)]
    assert [(len(texts), "".join(texts)) for texts in streams] == [(60, w) for w in wholes] * 50
