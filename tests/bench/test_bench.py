import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from minivllm.bench.figures import summarize
from minivllm.bench.load import PRESETS, RequestTiming, Round, Workload
from tests.support.commands import run
from tests.support.server import free_port

SMALL = ["--prompt-tokens=5", "--output-tokens=3", "--requests=4", "--rounds=1"]
ROLE = {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
WORD = {"choices": [{"delta": {"content": "a"}}]}
END = {"choices": [{"delta": {}, "finish_reason": "stop"}]}


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("minivllm.cli.bench.SETTLE", 0)


@pytest.fixture
def other():
    """Another make of server: HTTP/1.0, CRLF, no space after "data:", and no usage."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            server.seen.append((self.path, self.headers["authorization"], body))
            status, events = server.answer if len(server.seen) > 4 else (200, [WORD, END])
            if not status:
                self.rfile.read(1)  # until the client gives up
                return
            self.send_response(status)
            self.end_headers()
            self.wfile.writelines(f"data:{json.dumps(e)}\r\n\r\n".encode() for e in events)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.answer = [], (200, [ROLE, WORD, WORD, END])
        server.flags = [f"http://127.0.0.1:{server.server_port}/proxy/v1/", "--model=m", *SMALL]
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_two_servers_through_a_sweep_agree_with_the_servers_counts(server, capsys, tmp_path):
    before = server.settled()
    outputs = ["--json", tmp_path / "b.json", "--plot", tmp_path / "b.svg"]
    flags = [*SMALL, "--concurrency", 1, 4, "--shared-prefix=32", *outputs]
    code, out, err = run(capsys, "bench", f"a={server.port}", f"b={server.url}/v1", *flags)
    assert (code, err) == (0, "") and "first/this" in out and out.count("custom x4") == 2
    results = json.loads((tmp_path / "b.json").read_text())["results"]
    loads = [(each["server"], each["workload"]["concurrency"]) for each in results]
    assert loads == [("a", 1), ("b", 1), ("a", 4), ("b", 4)]
    for each in results:
        assert each["prompt_tokens_per_s"] == pytest.approx(37 * each["requests_per_s"])
        assert each["tokens_per_s"] == pytest.approx(3 * each["requests_per_s"])
    after = server.settled()
    assert after["totals"]["generated_tokens"] - before["totals"]["generated_tokens"] == 48 + 64
    assert after["cache"]["hit_tokens"] - before["cache"]["hit_tokens"] == 14 * 32
    assert "time between tokens" in (tmp_path / "b.svg").read_text()


def test_each_word_of_a_text_prompt_is_one_token(server):
    [body] = Workload(requests=1, prompt_tokens=(900, 900), form="text").bodies()
    assert server.call("/tokenize", {"prompt": " " + body["prompt"]})[1]["count"] == 900


def test_another_make_of_server(other, capsys):
    flags = ["--form=CHAT", "--rate=500", "--api-key=k", "--json"]
    code, out, err = run(capsys, "bench", *other.flags, *flags)
    [result] = json.loads(out)["results"]
    assert code == 0 and "4 replies ended early" in err and "no usage" in err
    assert result["tokens_per_s"] == pytest.approx(2 * result["requests_per_s"])
    path, key, body = other.seen[-1]
    assert (path, key, body["model"]) == ("/proxy/v1/chat/completions", "Bearer k", "m")


def test_usage_alone_may_end_a_reply(other, capsys):
    usage = {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 3}}
    other.answer = (200, [WORD, usage])
    code, out, err = run(capsys, "bench", *other.flags, "--json")
    [result] = json.loads(out)["results"]
    assert (code, err) == (0, "")
    assert result["tokens_per_s"] == pytest.approx(3 * result["requests_per_s"])


def test_the_settings_key_goes_to_no_other_server(other, capsys, monkeypatch):
    monkeypatch.setenv("MINIVLLM_API_KEY", "private")
    assert run(capsys, "bench", *other.flags)[0] == 0
    assert {key for _, key, _ in other.seen} == {None}


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((503, []), "503"),
        ((200, [WORD]), "the reply was cut off"),
        ((200, [WORD, {"error": {"message": "\x1b[2J"}}]), r"in the stream: \x1b[2J"),
        ((200, [{"choices": [1]}]), "an event is not in OpenAI's form"),
        ((0, []), "no whole reply"),
    ],
)
def test_failures_are_counted_and_earn_no_speed(other, answer, cause, capsys):
    other.answer = answer
    code, out, err = run(
        capsys, "bench", *other.flags, "--json", *["--timeout=1"] * (not answer[0])
    )
    assert code == 1 and f"4 failed with {cause}" in err
    assert json.loads(out)["results"][0]["tokens_per_s"] == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "cannot list the models"),
        (["--concurrency=0"], "whole number from 1"),
        (["--rate=nan"], "not a number"),
        (["--model=a", "--model=b"], "once for each"),
        (["--plot=a.txt"], "ends in .png"),
        (["--json=/nowhere/a.json"], "cannot write"),
        (["--requests=1000000", "--prompt-tokens=1000"], "tokens at most"),
    ],
)
def test_what_cannot_work_is_refused_first(flags, cause, capsys):
    code, _, err = run(capsys, "bench", free_port(), *flags)
    assert code and cause in err


def test_the_arithmetic_on_known_times():
    usage = {"prompt_tokens": 10, "completion_tokens": 3}
    requests = [
        RequestTiming(1, 3, [1.1, 1.2, 1.5], usage),
        RequestTiming(1, 3, [1.3, 1.4, 1.5], usage),
    ]
    ours = [
        Round(seconds, [*requests, RequestTiming(1, 3, [9], error="lost")]) for seconds in (1, 2, 6)
    ]
    found = summarize("b", Workload(), ours, [Round(s, requests) for s in (1, 1, 1)])
    assert (found.tokens_per_s, found.prompt_tokens_per_s, found.first_over_this) == (3, 10, 2)
    assert found.first_token_ms == pytest.approx({"p50": 200, "p90": 300, "p99": 300, "mean": 200})
    assert found.token_gap_ms["p50"] == pytest.approx(100) and found.errors == {"lost": 3}


def test_rounds_share_their_lengths_and_arrivals_but_not_their_tokens():
    first, second = ([body["prompt"] for body in PRESETS["prefix"].bodies()] for _ in range(2))
    assert list(map(len, first)) == list(map(len, second)) and first[0][:32] != second[0][:32]
    assert len({tuple(prompt[:768]) for prompt in first}) == 1
    assert Workload(rate=50, requests=5000).arrivals()[-1] == pytest.approx(100, rel=0.05)
