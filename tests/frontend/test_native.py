import json

import pytest

from tests.support.server import events

CHAT = "<|im_start|>user\nSay hi.<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    "prompt", ["Once upon a time", "天气很好 天气很好 天气", "🎉🦩 🎉🦩 🎉🦩 🎉"]
)
def test_events_join_to_the_plain_reply(server, prompt):
    fields = {"temperature": 0, "max_tokens": 16}
    plain, streamed = server.generate(prompt, **fields), list(server.stream(prompt, **fields))
    text = "".join(event["token"] for event in streamed)
    assert text == plain["text"] == plain["generated"] == plain["choices"][0]["text"]
    assert "\ufffd" not in text[:-1] and text.isascii() == prompt.isascii()
    assert [event["index"] for event in streamed] == list(range(plain["tokens_generated"]))
    assert [event["finish_reason"] for event in streamed] == [None] * 15 + ["length"]
    assert streamed[-1]["usage"] == plain["usage"]


def test_the_accept_header_asks_for_events(server):
    body, accept = {"prompt": "a", "max_tokens": 2}, {"Accept": "Text/Event-Stream"}
    with server.open("/generate", body, accept) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        assert response.headers["x-accel-buffering"] == "no"
        assert {event["id"] for event in events(response)} == {response.headers["x-request-id"]}
    assert "text" in server.call("/generate", body | {"stream": False}, headers=accept)[1]


def test_only_openais_stream_ends_with_done(server):
    assert list(server.stream("a", "/v1/completions", max_tokens=1))[1:] == ["[DONE]"]
    assert list(server.stream("a", max_tokens=1))[1:] == []


def test_each_way_to_end(server):
    def finish(**fields):
        reply = server.generate(CHAT, temperature=0, **fields)
        return reply["choices"][0]["finish_reason"], reply["tokens_generated"], reply["text"]

    reason, count, text = finish()
    assert reason == "stop" and "<|im_end|>" not in text
    assert finish(ignore_eos=True, max_tokens=count + 2)[:2] == ("length", count + 2)
    assert finish(stop_sequences=[text[2:]])[::2] == ("stop_sequence", text[:2])


def test_the_reported_seed_repeats_the_reply(server):
    first, second = (server.generate("Names:", max_tokens=12, temperature=2) for _ in range(2))
    again = server.generate("Names:", max_tokens=12, temperature=2, seed=first["seed"])
    assert again["text"] == first["text"] != second["text"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_ordinary_variations_of_a_body(server, encoding):
    """No Content-Type, a byte order mark, CRLF, nulls, neutral values and unknown fields."""
    fields = {"prompt": "Café", "temperature": 0, "max_tokens": 3}
    extras = {"stop": None, "seed": None, "user": "x", "n": 1, "min_p": 0.0, "max_tokens": 3.0}
    body = json.dumps(fields | extras, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    status, reply = server.call("/generate", body.encode(encoding))
    assert (status, reply["text"]) == (200, server.generate(**fields)["text"])


def test_stats_count_the_work(server):
    before = server.settled()["totals"]
    accepted = server.stats()["speculation"]["accepted_tokens"]
    server.generate([11, 12, 13], max_tokens=4, ignore_eos=True)
    stats = server.settled()
    added = {name: stats["totals"][name] - count for name, count in before.items()}
    assert added.pop("busy_seconds") > 0
    tokens = {"prefill_tokens": 3, "generated_tokens": 4, "padding_rows": 0}
    steps = 4 - (stats["speculation"]["accepted_tokens"] - accepted)
    assert added == {"steps": steps, "batched_choices": steps, **tokens}
    assert stats["throughput"]["generation_tokens_per_s"] > 0
    [worker] = stats["workers"]
    assert (worker["pid"], worker["status"]) == (server.find("worker-0.1").pid, "ready")


def test_a_request_is_logged_by_its_id_and_its_text_cannot_forge_a_line(server):
    request_id = server.generate("a", max_tokens=1)["id"]
    server.call("/generate", {"prompt": "a", "model": "\x1b[2J\nforged"})
    server.settled()
    assert f"request {request_id} to smol: length, 1 in (0 cached), 1 out" in server.log()
    assert "forged" in server.log() and "\x1b" not in server.log()
    assert not any(line.split("|")[-1].startswith(" forged") for line in server.log().split("\n"))
