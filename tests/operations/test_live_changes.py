import contextlib
import json

import psutil
import pytest

from minivllm import LLM, SamplingParams
from minivllm.cli import main
from tests.support import tiny
from tests.support.server import describe_now, eventually
from tools.overload import crowd

LONG = {"max_tokens": 8000, "ignore_eos": True, "seed": 1}
PROMPT = tiny.ids(100)


@contextlib.contextmanager
def configured(server, **changes):
    before = server.change("PATCH", "config")
    server.change("PATCH", "config", **changes)
    yield
    server.change("PATCH", "config", **before)


def hold_a_slot(server):
    return server.open("/generate", {"prompt": "My", "stream": True, "n": 100} | LONG)


def cached(server):
    reply = server.generate(PROMPT, max_tokens=9, seed=1, logprobs=0)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"]


def test_the_admin_key_is_needed_and_private(own):
    for method, path in (("PUT", "workers"), ("GET", "stats"), ("POST", "cache/save")):
        for headers in ({}, {"Authorization": "Bearer wrong"}):
            assert (
                own.call(f"/admin/{path}", {"count": 2}, method=method, headers=headers)[0] == 401
            )
    assert (own.folder / "admin_key").stat().st_mode & 0o777 == 0o600
    assert (own.folder / "admin_key").read_text().strip() not in own.log()


@pytest.mark.parametrize(
    ("method", "path", "body", "cause"),
    [
        ("PUT", "workers", {"count": 0}, "count"),
        ("PUT", "model", {}, "model is required"),
        ("PUT", "model", {"model": "\ud800"}, "model"),
        ("PATCH", "config", {"port": 1}, "port cannot be set here"),
        ("PATCH", "config", {"\ud800": 1}, "cannot be set here"),
        ("PATCH", "config", {"queue_high": 2**70}, "queue_high"),
        ("PATCH", "config", {"queue_timeout_s": True}, "queue_timeout_s"),
        ("PATCH", "config", {"routing": "random"}, "cache-aware"),
        ("PATCH", "config", {"max_batch_size": 2, "queue_low": 5000}, "above queue_high"),
        ("POST", "cache/save", {"name": "../up"}, "name"),
        ("POST", "cache/save", {"name": "a\n"}, "name"),
    ],
)
def test_a_bad_change_is_refused_whole(own, method, path, body, cause):
    before = own.change("PATCH", "config")
    status, reply = own.admin(method, path, body)
    assert status == 400 and cause in reply["error"]["message"]
    assert own.change("PATCH", "config") == before


def test_overload_is_refused_from_the_high_mark_until_the_low_one(own):
    def depth_is(count):
        eventually(lambda: own.stats()["queue_depth"] == count)

    with configured(own, max_batch_size=1, queue_high=102, queue_low=101), hold_a_slot(own):
        waiting = [own.send("/generate", {"prompt": "My"}) for _ in range(3)]
        for depth in (102, 101):
            depth_is(depth)
            with own.open("/v1/embeddings", {"input": "My"}) as refused:
                assert (refused.status, refused.getheader("retry-after")) == (503, "1")
                assert json.load(refused)["error"]["code"] == "overloaded"
            assert own.healthy()
            waiting.pop().close()
        depth_is(100)
        preemptions = own.stats()["preemptions"]
        assert own.generate("My", max_tokens=3, ignore_eos=True, priority="HIGH")["text"]
        eventually(lambda: own.stats()["preemptions"] > preemptions)
        waiting.pop().close()


def test_a_stream_that_cannot_start_gets_a_real_408(own):
    with configured(own, max_batch_size=1, queue_timeout_s=0.5), hold_a_slot(own):
        status, reply = own.call("/generate", {"prompt": "My", "stream": True, "priority": 1})
        assert (status, reply["error"]["code"]) == (408, "queue_timeout")
        assert own.stats()["open_replies"] == 1


def test_three_thousand_connections_each_get_a_clean_answer(own):
    with configured(own, queue_high=100, queue_low=50, max_batch_size=2):  # slower than they come
        outcomes = crowd(own.port, 3000)
    assert outcomes.keys() <= {"200", "408", "503"} and outcomes["200"] and outcomes["503"]
    assert not own.settled()["overloaded"]


def test_batches_can_grow_past_what_the_worker_began_with(own):
    body = {"n": 50, "max_tokens": 200, "ignore_eos": True, "seed": 1}
    before, stream = own.generate("My", **body), own.stream("My", **LONG)
    next(stream)
    with configured(own, max_batch_size=128, max_batch_tokens=1024):
        with contextlib.closing(own.send("/generate", {"prompt": "My", "n": 100} | LONG)):
            eventually(lambda: own.stats()["active_requests"] >= 100)
        assert own.generate("My", **body)["choices"] == before["choices"]
    stream.close()


def test_memory_pressure_gives_the_cache_back_and_changes_no_token(own):
    def level():
        return own.stats()["workers"][0]["memory_pressure"]

    _, choices = cached(own)
    with configured(own, min_free_memory_mb=10**9):
        eventually(lambda: level() and own.stats()["cache"]["used_bytes"] == 0)
        assert cached(own) == (0, choices)
        assert (
            own.admin("PUT", "workers", {"count": 2})[1]["error"]["code"] == "insufficient_memory"
        )
    eventually(lambda: not level())
    assert [cached(own), cached(own)] == [(0, choices), (96, choices)]


def test_workers_share_their_weights_and_a_snapshot_outlives_them(own, capsys):
    def admin(*words):
        assert main(["admin", *words, "--port", str(own.port)]) == 0
        return json.loads(capsys.readouterr().out)

    _, choices = cached(own)
    assert admin("save", "kept")["tokens"] >= 96
    assert admin("workers", "2") == {"count": 2}
    workers = [psutil.Process(worker["pid"]) for worker in admin("status")["workers"]]
    files = [{m.path for m in each.memory_maps() if m.path.endswith(".packed")} for each in workers]
    assert len(files[0]) == 1 and files[0] == files[1]
    workers[0].kill()
    eventually(lambda: own.stats()["workers"][0]["status"] != "ready")
    admin("workers", "1")
    assert own.stats()["cache"]["used_bytes"] == 0
    assert admin("load", "kept")["tokens"] >= 96
    assert cached(own) == (96, choices)
    assert admin("config", "Queue-Aging-S=2.5")["queue_aging_s"] == 2.5
    assert main(["admin", "--port", str(own.port), "load", "absent"]) == 1
    assert "there is no snapshot 'absent'" in capsys.readouterr().err


def test_a_swap_lets_a_stream_end_on_the_old_model_and_tokenizer(own, model, tmp_path):
    def tokens():
        return own.call("/tokenize", {"prompt": "My dog"})[1]["tokens"]

    other, words = tiny.build(tmp_path, "gpt2"), tiny.tokenizer()
    words.add_tokens(["My dog"])
    words.save_pretrained(other)
    describe_now(other)
    status, reply = own.admin("PUT", "model", {"model": str(tmp_path / "absent")})
    assert status == 400 and "absent" in reply["error"]["message"]

    brief = LONG | {"max_tokens": 3000}
    old_tokens, expected = tokens(), own.generate("My", **brief)["text"]
    own.change("POST", "cache/save", name="old")
    with configured(own, max_batch_size=1, queue_aging_s=600):
        stream = own.stream("My", priority="low", **brief)
        first = next(stream)
        with own.open(
            "/generate", {"prompt": "My", "stream": True, "n": 100, "priority": "high"} | LONG
        ):
            swap = own.send("/admin/model", {"model": str(other)}, own.admin_headers(), "PUT")
            eventually(lambda: tokens() != old_tokens, 120)
            reply = own.generate("My dog", max_tokens=9, seed=1, model=str(other))
            assert [worker["model"] for worker in own.stats()["workers"]] == [
                str(model),
                str(other),
            ]
        assert "".join(event["token"] for event in [first, *stream]) == expected
        with contextlib.closing(swap):
            assert json.load(swap.getresponse()) == {"model": str(other), "previous": str(model)}
    assert (
        reply["text"] == LLM(other).generate("My dog", SamplingParams(max_tokens=9, seed=1))[0].text
    )
    assert own.call("/v1/models")[1]["data"][0]["max_model_len"] == 256
    assert [worker["model"] for worker in own.stats()["workers"]] == [str(other)]
    status, reply = own.admin("POST", "cache/load", {"name": "old"})
    assert status == 409 and "another model" in reply["error"]["message"]
