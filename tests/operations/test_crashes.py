import json
import signal

import psutil
import pytest

from tests.support.server import Server, eventually
from tools import chaos

LONG = {"max_tokens": 1500, "ignore_eos": True, "seed": 1, "presence_penalty": 0.5}


def worker_of(server):
    eventually(server.healthy, 120)
    return psutil.Process(server.stats()["workers"][0]["pid"])


def refusal(server):
    return server.call("/health")[1].get("error", {}).get("code")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_the_only_worker_is_lost_and_its_streams_go_on(own, number):
    worker, expected = worker_of(own), own.generate("My", n=2, **LONG)
    descriptors = [own.find(name).num_fds() for name in ("scheduler", "executor")]
    stream = own.stream("My", n=2, **LONG)
    events = [next(stream)]
    worker.send_signal(number)
    eventually(lambda: refusal(own) == "unresponsive")
    assert own.generate("My dog", max_tokens=2, ignore_eos=True)["tokens_generated"] == 2
    events += stream
    for choice in expected["choices"]:
        mine = [event for event in events if event["choice"] == choice["index"]]
        assert [event["index"] for event in mine] == list(range(LONG["max_tokens"]))
        assert "".join(event["token"] for event in mine) == choice["text"]
    assert not worker.is_running() and own.healthy()
    assert [own.find(name).num_fds() for name in ("scheduler", "executor")] == descriptors


def test_with_no_way_back_clients_get_an_error_and_later_the_worker_rejoins(own, model):
    worker, stream, weights = worker_of(own), own.stream("My", **LONG), model / "model.safetensors"
    next(stream)
    worker.suspend()
    content = weights.read_bytes()
    weights.write_bytes(content[:-4] + bytes(4))
    worker.kill()
    error = list(stream)[-1]["error"]
    assert error["code"] == "no_worker" and "has changed since it was loaded" in error["message"]
    assert own.call("/generate", {"prompt": "My"})[0] == 503
    weights.write_bytes(content)
    assert worker_of(own) != worker and own.generate("My", max_tokens=0)


FAULT = """
import sys
if "minivllm.executor.child" in sys.orig_argv and sys.orig_argv[-1].startswith("worker"):
    from minivllm.worker.sequence_state import SequenceState
    sound = SequenceState.add_prefill
    def faulty(self, *arguments):
        assert 350 not in self.tokens, "a planted fault"
        return sound(self, *arguments)
    SequenceState.add_prefill = faulty
"""


def test_a_request_that_hits_a_fatal_error_fails_alone(tiny_llama, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULT)
    with Server("--model", tiny_llama, env={"PYTHONPATH": str(tmp_path)}) as server:
        expected = server.wait_until_ready().generate("My", **LONG)["text"]
        streams = [server.stream("My", **LONG) for _ in range(2)]
        firsts = [next(stream) for stream in streams]
        with server.open("/generate", {"prompt": [5, 350]}) as reply:
            assert (reply.status, reply.getheader("x-should-retry")) == (500, "false")
            assert json.load(reply)["error"]["code"] == "request_failed"
        for first, stream in zip(firsts, streams, strict=True):
            assert "".join(event["token"] for event in [first, *stream]) == expected
        assert "failed: AssertionError: a planted fault" in server.log()


def test_chaos_with_a_swap_and_a_drain(capsys):
    code = chaos.main(
        ["--faults=8", "--freezes=0", "--requests=24", "--clients=4", "--max-tokens=60"]
    )
    report = json.loads(capsys.readouterr().out)
    assert (code, report["lost"], report["changed"], report["left_over"]) == (0, [], [], [])
    assert sum(report["faults"].values()) >= 7 and report["changes"]["swap"]
    assert report["when"]["during a swap"] and report["when"]["during a drain"]
