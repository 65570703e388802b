"""However the server ends, its clients are told and nothing is left behind."""

import contextlib
import signal

import pytest

from tests.support.server import Server, eventually

LONG = {"max_tokens": 8000, "ignore_eos": True}


@pytest.fixture
def start(tiny_llama):
    with contextlib.ExitStack() as cleanup:
        env = {"MINIVLLM_MODEL": str(tiny_llama), "MINIVLLM_KV_CACHE_TOKENS": "8192"}
        yield lambda *flags, **more: cleanup.enter_context(Server(*flags, env=env, **more))


def begun(server, **fields):
    stream = server.wait_until_ready().stream("My", **LONG | fields)
    next(stream)
    return stream


@pytest.mark.parametrize("honcho", [False, True])
def test_ctrl_c_lets_a_stream_finish_and_refuses_new_ones(start, honcho):
    server = start(honcho=honcho)
    stream, worker = begun(server, max_tokens=3000), server.find("worker-0.1")
    worker.suspend()  # so that the stream is surely still open
    server.press_ctrl_c()
    eventually(lambda: not server.healthy())
    assert server.call("/generate", {"prompt": "My"})[0] == 503
    worker.resume()
    last = list(stream)[-1]
    assert (last["index"], last["finish_reason"]) == (2999, "length")
    assert server.assert_gone() == (130 if honcho else 0)


@pytest.mark.parametrize("by", ["the time limit", "a second signal"])
def test_a_drain_that_is_cut_short_ends_streams_with_an_error(start, by):
    server = start("--drain-timeout-s", "0.2" if by == "the time limit" else "600")
    stream = begun(server)
    server.find("worker-0.1").suspend()
    server.process.terminate()
    if by == "a second signal":
        eventually(lambda: "finishing open requests" in server.log())
        server.process.terminate()
    assert list(stream)[-1]["error"]["code"] == "shutting_down"
    assert server.assert_gone() == 0


@pytest.mark.parametrize("process", ["frontend", "preparer.1", "worker-0.1"])
def test_ctrl_c_while_loading(start, process):
    server = start()
    eventually(lambda: server.find(process))
    server.press_ctrl_c()
    assert server.assert_gone() == 0


@pytest.mark.parametrize("honcho", [False, True])
def test_sigkill_of_the_parent(start, honcho):
    server = start(honcho=honcho).wait_until_ready()
    server.process.kill()
    assert server.assert_gone() == -signal.SIGKILL


@pytest.mark.parametrize("process", ["scheduler", "executor"])
def test_a_death_with_no_supervisor_is_an_error_event_and_a_failing_exit(start, process):
    server = start()
    stream, stage = begun(server), server.find(process)
    stage.parent().kill()
    stage.kill()
    error = list(stream)[-1]["error"]
    assert error["code"] == "engine_failed" and process in error["message"]
    assert server.assert_gone() == 1


def test_a_restart_after_everything_was_killed_and_then_ctrl_c_while_idle(start):
    first = start().wait_until_ready()
    for process in [*first.descendants(), first.process]:
        process.send_signal(signal.SIGSTOP)
    for process in [*first.descendants(), first.process]:
        process.kill()
    first.process.wait()
    assert list(first.folder.iterdir())
    second = start(port=first.port).wait_until_ready()
    assert second.generate("My", max_tokens=2, ignore_eos=True)["tokens_generated"] == 2
    second.press_ctrl_c()
    assert second.assert_gone() == 0
