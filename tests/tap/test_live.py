import itertools
import json
import os
import socket
import stat
import subprocess
import sys
import tempfile

import pytest

from minivllm.tap.listener import Tap
from minivllm.wire import messages as m
from minivllm.wire import tap_publisher
from minivllm.wire.folder import RunFolder, running_ports
from minivllm.wire.transport import Transport
from tests.support.commands import run
from tests.support.scripted import WEATHER
from tests.support.server import BIN, ROOT, Server, eventually, free_port

RING = ["frontend", "tokenizer", "scheduler", "worker-0.1", "scheduler", "detokenizer", "frontend"]


@pytest.fixture
def tap(tmp_path):
    started, output = [], tmp_path / "tap"

    def start(*command):
        with output.open("w") as file:
            started.append(subprocess.Popen(command, stdout=file))
        return lambda: output.read_text().split("\n")[:-1]

    yield start
    for process in started:
        process.terminate()
        process.wait()


@pytest.fixture
def own_tmp(monkeypatch):
    """Where no other test's server is. pytest's own folders are too long for sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield folder


def test_one_request_is_seen_on_every_edge_of_the_ring(server, tap):
    lines = tap(BIN / "minivllm", "tap", "--json", "--port", str(server.port))

    def path_of_a_request():
        request_id = server.generate("Hello", max_tokens=1)["id"]
        server.settled()
        seen = [json.loads(line) for line in lines() if request_id in line]
        return len(seen) >= 7 and sorted(seen, key=lambda message: message["time"])

    path = eventually(path_of_a_request)
    assert {(hop["from"], hop["to"]) for hop in path} == set(itertools.pairwise(RING))
    assert (path[0]["type"], path[0]["body"]["prompts"]) == ("Request", ["Hello"])


def test_a_tap_finds_its_server_and_prints_text_as_text(tiny_llama, tap, own_tmp, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(own_tmp))
    lines = tap(sys.executable, ROOT / "tools/zmq_tap.py")
    with Server("--model", tiny_llama) as server:
        server.wait_until_ready()

        def seen():  # the tap may find the server only after the first request
            server.generate("My\x1b[2J\ndog", max_tokens=1)
            return all(any(word in line for line in lines()) for word in ("prompts=[", " Step "))

        eventually(seen)
    shown = [" ".join(line.split()[1:]) for line in lines()]
    assert any(line.startswith("scheduler -> worker-0.1 Step") for line in shown)
    assert any(r"prompts=['My\x1b[2J\ndog']" in line for line in shown)


@pytest.mark.parametrize(("count", "size"), [(50_000, 200), (8000, tap_publisher.LARGE)])
def test_a_tap_that_stops_reading_blocks_nothing_and_learns_what_it_missed(
    count, size, monkeypatch
):
    monkeypatch.setattr(tap_publisher, "LARGE_BACKLOG", 1 << 20)
    folder = RunFolder(free_port())
    with folder.claim("sender"):
        transport, tap = Transport(folder, "sender"), Tap(folder)
        eventually(lambda: transport.send("sender", m.Discard("hello")) or tap.take())
        for number in range(count):
            transport.send("sender", m.Discard(f"{number}".ljust(size)))
        seen, later = [], itertools.count(count)
        while not seen or int(seen[-1].body["request"]) < count:
            if not (messages := tap.take()):
                transport.send("sender", m.Discard(str(next(later))))
            seen += [message for message in messages if message.body["request"] != "hello"]
        transport.close(), tap.close()
    dropped = sum(message.dropped for message in seen)
    assert dropped > 0 and len(seen) + dropped == int(seen[-1].body["request"]) + 1


def test_a_killed_server_is_passed_over_and_two_need_a_choice(own_tmp, capsys):
    folders = [RunFolder(port) for port in (1, 2, 3)]
    with folders[0].claim("a"), folders[1].claim("a"), folders[2].claim("a"):
        with socket.socket(socket.AF_UNIX) as dead:
            dead.bind(str(folders[0].path / "a.tap"))
        transports = [Transport(folder, "a") for folder in folders[1:]]
        assert running_ports() == [2, 3]
        assert "[2, 3]; choose one" in subprocess.getoutput(f"TMPDIR={own_tmp} {BIN}/minivllm tap")
        for transport in transports:
            transport.close()


def test_another_user_cannot_attach(server):
    assert stat.S_IMODE(server.folder.stat().st_mode) == 0o700
    if os.getuid() == 0:  # only root can become another
        attempt = "import os, socket, sys; s = socket.socket(socket.AF_UNIX); os.setuid(65534); "
        command = [sys.executable, "-c", attempt + "s.connect(sys.argv[1])"]
        tried = subprocess.run([*command, server.folder / "frontend.tap"], capture_output=True)
        assert b"PermissionError" in tried.stderr


def test_a_recording_of_every_kind_of_request_replays_the_same(server, tmp_path, capsys):
    file, chat = tmp_path / "calls.tap", [{"role": "user", "content": "Weather in Lima?"}]
    penalties = {"repetition_penalty": 1.3, "logit_bias": {"260": 4}, "top_k": 9, "priority": "low"}
    schema = {"type": "json_schema", "json_schema": {"schema": {"enum": ["a", "b", "c"]}}}
    calls = [
        ("/v1/completions", {"prompt": ["One", "Two"], "n": 2, "echo": True, "logprobs": 1}),
        ("/generate", {"prompt": [5, 6], "max_tokens": 9, "stop": "e", **penalties}),
        ("/chat", {"messages": chat, "tools": [WEATHER], "tool_choice": WEATHER, "max_tokens": 9}),
        ("/v1/chat/completions", {"messages": chat, "response_format": schema, "logprobs": True}),
        ("/generate", {"prompt": "Too long", "max_tokens": 9999}),
        ("/embeddings", {"input": "One", "dimensions": 4}),
    ]
    command = [BIN / "minivllm", "tap", f"--port={server.port}", "--record", file]
    with subprocess.Popen(command) as recording:
        try:
            eventually(lambda: file.exists() and b"Stats" in file.read_bytes())
            for call in calls:
                server.call(*call)
            next(stream := server.stream("Left early", max_tokens=900, ignore_eos=True))
            stream.close()
            server.settled()
        finally:
            recording.terminate()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    code, _, err = run(capsys, "tap", "--read", file, "--replay", "--speed=99", "--url", server.url)
    assert (code, err) == (0, "6 same, 1 answered\n")


def test_a_replay_on_another_model_differs(server, capsys):
    flags = ["--replay", "--speed=99", "--prompt=my dog", "--port", server.port]
    code, out, _ = run(capsys, "tap", "--read", ROOT / "tests/samples/tap-v1.tap", *flags)
    assert code == 1 and "different" in out


def test_the_demo_shows_three_streams_in_one_batch(server):
    command = [sys.executable, ROOT / "tools/demo.py", f"--port={server.port}", "--max-tokens=24"]
    shown = subprocess.check_output(command, text=True, env=os.environ | {"COLUMNS": "120"})
    assert shown.count("24 tokens, first in") == 3
    assert 3 * 12 < shown.count("▄") <= 3 * 23 + 1  # an accepted draft token saves a step
    assert "22" in shown.splitlines()[-2]
