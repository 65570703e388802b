import contextlib
import os
import select
import shutil
import socket
import subprocess

import pytest

from minivllm.wire.folder import RunFolder
from minivllm.wire.messages import STAGES
from tests.support import tiny
from tests.support.server import ALL_THREADS, BIN, Client, Server, eventually, free_port


def test_one_line_says_that_it_is_ready_and_where(server):
    [line] = [line for line in server.log().splitlines() if "ready" in line]
    assert f"minivllm is ready at http://127.0.0.1:{server.port}" in line


def test_only_the_worker_loads_torch(server):
    def has_torch(name):
        return any("libtorch" in region.path for region in server.find(name).memory_maps())

    assert [name for name in (*STAGES, "worker-0.1") if has_torch(name)] == ["worker-0.1"]


def test_stages_may_start_one_by_one_with_the_frontend_last(tiny_llama):
    client, started = Client(free_port()), []
    try:
        for name in reversed(STAGES):
            flags = ["--port", str(client.port), "--model", tiny_llama]
            started.append(subprocess.Popen([BIN / "minivllm", "stage", name, *flags]))
            eventually((RunFolder(client.port).path / f"{name}.inbox").exists)
        eventually(client.healthy, 600)
        assert client.generate("My", max_tokens=2, ignore_eos=True)["tokens_generated"] == 2
    finally:
        for process in started:
            process.terminate()
    assert [process.wait(60) for process in started] == [0] * 5


@pytest.mark.skipif(not shutil.which("taskset"), reason="needs taskset")
def test_a_second_server_with_a_long_tmpdir_and_one_core(server, tiny_llama, tmp_path):
    folder = tmp_path / ("long" * 30)
    folder.mkdir()
    one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    env = {"TMPDIR": str(folder)} | ALL_THREADS
    with Server("--model", tiny_llama, env=env, before=one_core) as second:
        second.wait_until_ready()
        counts = [s.generate("My dog")["usage"]["prompt_tokens"] for s in (server, second)]
        assert counts == [2, 3]  # only the second model adds a BOS
        assert "1 threads" in second.log()
        second.press_ctrl_c()
        assert second.assert_gone() == 0
    assert not list(folder.iterdir()) and server.healthy()


@pytest.mark.parametrize("honcho", [False, True])
def test_a_busy_port(tiny_llama, honcho):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port, env = taken.getsockname()[1], {"MINIVLLM_MODEL": str(tiny_llama)}
        with Server(port=port, honcho=honcho, env=env) as server:
            assert server.process.wait(60) != 0
            assert f"port {port} on 127.0.0.1 is already in use" in server.log()
            assert "Traceback" not in server.log()


def test_a_second_server_on_one_port_leaves_the_first_alone(server):
    with Server(port=server.port, honcho=True) as second:
        assert second.process.wait(60) != 0
        assert "in use by another minivllm" in second.log()
    assert server.generate("a", max_tokens=1)["tokens_generated"] == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-batch-size", "lots"], "invalid max_batch_size 'lots'"),
        (["--model", "./nowhere"], "nowhere"),
        (["--max-model-len", "999"], "the model's context is 256"),
        ([], "model.safetensors is not a readable safetensors file"),
    ],
)
def test_a_start_that_fails_says_why(tmp_path, flags, message):
    (tiny.build(tmp_path) / "model.safetensors").write_bytes(b"damaged")
    with Server("--model", tmp_path, *flags) as server:
        assert server.assert_gone() == 1
        assert message in server.log()


def test_health_says_loading_and_a_worker_that_freezes_then_stops_the_start(tiny_llama):
    with Server("--model", tiny_llama) as server:
        eventually(lambda: server.find("worker-0.1"), 120).suspend()
        eventually((server.folder / "frontend.inbox").exists)
        assert server.call("/health")[1]["error"]["code"] == "loading"
        assert server.call("/generate", {"prompt": "My"})[0] == 503
        assert server.assert_gone() == 1 and "worker-0.1 was frozen" in server.log()


def test_health_answers_while_a_huge_prompt_is_tokenized(server):
    with contextlib.closing(server.send("/tokenize", {"prompt": "a b " * 500_000})) as huge:
        tokenizer = server.find("tokenizer")
        tokenizer.suspend()  # however quick this machine is, it is then still at work
        try:
            assert server.healthy()
        finally:
            tokenizer.resume()
        assert huge.getresponse().status == 200


def test_health_stays_good_and_the_worker_alive_through_a_step_of_many_seconds(server):
    before, workers = server.change("PATCH", "config"), server.stats()["workers"]
    server.change("PATCH", "config", max_batch_tokens=4096)
    body = {"prompt": [[100 + number] * 1000 for number in range(4)], "max_tokens": 1}
    with contextlib.closing(server.send("/generate", body)) as long:
        while not select.select([long.sock], [], [], 0.1)[0]:
            assert server.healthy()
        assert long.getresponse().status == 200
    server.change("PATCH", "config", **before)
    assert server.stats()["workers"][0]["pid"] == workers[0]["pid"]
