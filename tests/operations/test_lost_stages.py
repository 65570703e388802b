"""Real stages are killed and frozen under real streams. tools/chaos.py does much more of it."""

import shutil
import signal

import psutil
import pytest

from minivllm.supervisor import SUPERVISED
from tests.support.server import ROOT, Server, eventually

LONG = {"max_tokens": 2500, "ignore_eos": True, "seed": 1, "presence_penalty": 0.5, "n": 2}


def stages_of(server):
    return eventually(lambda: server.healthy() and server.stats()["stages"], 120)


def texts(events):
    events = list(events)
    return ["".join(e["token"] for e in events if e["choice"] == choice) for choice in (0, 1)]


@pytest.fixture(scope="module")
def expected(own):
    own.change("PATCH", "config", max_batch_size=7)
    return [choice["text"] for choice in own.generate("My", **LONG)["choices"]]


def through(server, fault):
    """Return a stream's texts, with the fault surely in its midst."""
    worker = psutil.Process(server.stats()["workers"][0]["pid"])
    stream = server.stream("My", **LONG)
    first = next(stream)
    worker.suspend()
    fault()
    if worker.is_running():
        worker.resume()
    return texts([first, *stream])


@pytest.mark.parametrize(
    ("names", "number"),
    [
        *(([name], signal.SIGKILL) for name in SUPERVISED),
        (["tokenizer", "scheduler", "detokenizer"], signal.SIGSTOP),
    ],
    ids=[*SUPERVISED, "three frozen"],
)
def test_streams_and_live_changes_outlive_a_stage(own, expected, names, number):
    before, [worker] = stages_of(own), own.settled()["workers"]
    victims = [psutil.Process(before[name]["pid"]) for name in names]
    assert through(own, lambda: [each.send_signal(number) for each in victims]) == expected
    after, stats = stages_of(own), own.settled()
    for name in SUPERVISED:
        assert after[name]["restarts"] == before[name]["restarts"] + (name in names)
        assert (after[name]["pid"] == before[name]["pid"]) == (name not in names)
    assert (stats["workers"][0]["pid"] == worker["pid"]) == (names != ["executor"])
    assert (stats["config"]["max_batch_size"], stats["cache"]["active_blocks"]) == (7, 0)
    with own.open("/metrics") as metrics:
        assert f'stage="{names[0]}"}} {after[names[0]]["restarts"]}.0' in metrics.read().decode()
    assert f"lost a stage stage={names[0]}" in own.log()


def test_a_run_folder_that_is_deleted_is_made_again(own, expected, tmp_path):
    before, names = stages_of(own), set(own.folder.iterdir())
    shutil.rmtree(own.folder.rename(tmp_path / "gone"))  # at one stroke, as files soon come back
    eventually(lambda: set(own.folder.glob("*")) == names)
    assert own.change("PUT", "workers", count=1) == {"count": 1}
    assert through(own, psutil.Process(before["scheduler"]["pid"]).kill) == expected


FAULT = """
import os, sys
if sys.orig_argv[-1] == "tokenizer" and "_MINIVLLM_SUPERVISOR" in os.environ:
    if os.path.exists(os.environ["BROKEN"]):
        os.abort()
    from minivllm.tokenizer.encoder import Encoder
    sound = Encoder.encode
    Encoder.encode = lambda self, each: os.abort() if "!" in each.prompts else sound(self, each)
"""


def test_a_deadly_request_fails_alone_and_a_stage_that_cannot_start_ends_the_server(
    tiny_llama, tmp_path
):
    (tmp_path / "sitecustomize.py").write_text(FAULT)
    broken = tmp_path / "broken"
    env = {"PYTHONPATH": f"{tmp_path}:{ROOT}", "BROKEN": str(broken)}
    with Server("--model", tiny_llama, env=env) as server:
        expected = texts(server.wait_until_ready().stream("My", **LONG))
        stream = server.stream("My", **LONG)
        first = next(stream)
        status, reply = server.call("/generate", {"prompt": "!"})
        assert status == 500 and "SIGABRT on this request" in reply["error"]["message"]
        assert texts([first, *stream]) == expected
        broken.touch()
        status, reply = server.call("/generate", {"prompt": "!"})
        assert (status, reply["error"]["code"]) == (500, "engine_failed")
        assert server.assert_gone() == 1
        assert "the tokenizer keeps dying: it was killed by SIGABRT" in server.log()
