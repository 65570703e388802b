import itertools
import json
import subprocess
import sys

import pytest

from minivllm.wire import messages as m
from minivllm.wire.folder import RunFolder
from minivllm.wire.post import Post
from minivllm.wire.tap import Tap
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


def test_a_tap_can_wait_for_its_server_and_prints_text_as_text(tiny_llama, tap):
    port = free_port()
    lines = tap(sys.executable, ROOT / "tools/zmq_tap.py", "--port", str(port))
    with Server("--model", tiny_llama, port=port) as server:
        server.wait_until_ready().generate("My\x1b[2J\ndog", max_tokens=1)
        eventually(lambda: any("Deltas" in line for line in lines()))
    shown = [" ".join(line.split()[1:]) for line in lines()]
    assert any(line.startswith("scheduler -> executor Spawn") for line in shown)
    assert any(r"prompts=['My\x1b[2J\ndog']" in line for line in shown)


def test_a_tap_that_stops_reading_blocks_nothing_and_learns_what_it_missed():
    folder, count = RunFolder(free_port()), 50_000
    with folder.claim("sender"):
        post, tap = Post(folder, "sender"), Tap(folder)
        eventually(lambda: post.send("sender", m.Discard("hello")) or tap.next())
        for number in range(count):
            post.send("sender", m.Discard(f"{number:0200}"))
        seen, later = [], itertools.count(count)
        while not seen or int(seen[-1].body["request"]) < count:
            if (message := tap.next()) is None:
                post.send("sender", m.Discard(str(next(later))))
            elif message.body["request"] != "hello":
                seen.append(message)
        post.close(), tap.close()
    dropped = sum(message.dropped for message in seen)
    assert dropped > 0 and len(seen) + dropped == int(seen[-1].body["request"]) + 1
