"""Workers on a real Ray cluster. The tests share one server, in order, and the last stops it."""

import contextlib
import json
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from minivllm import LLM, SamplingParams
from minivllm.tap.listener import Tap
from minivllm.wire.folder import RunFolder
from tests.support import tiny
from tests.support.server import ALL_THREADS, ROOT, Server, alive, eventually, free_port

LONG = {"max_tokens": 4000, "ignore_eos": True, "seed": 1}


@pytest.fixture(scope="module")
def ray(tiny_llama, tmp_path_factory):
    folder, env = tmp_path_factory.mktemp("work"), {"PYTHONSAFEPATH": "1"} | ALL_THREADS
    (folder / "minivllm.py").write_text("raise SystemExit('the working folder is on the path')")
    flags = ("--launcher=ray", "--ray-address=local", "--workers=2", "--log-format=json")
    flags += ("--admin-key=hidden",)
    with Server("--model", tiny_llama, *flags, cwd=folder, env=env) as running:
        running.admin_headers = lambda: {"Authorization": "Bearer hidden"}
        yield running.wait_until_ready()


@pytest.fixture(scope="module")
def expected(tiny_llama):
    return LLM(tiny_llama).generate("My", SamplingParams(**LONG))[0].text


def workers(server):
    return [psutil.Process(each["pid"]) for each in server.stats()["workers"]]


def held_stream(server):
    """A stream whose worker is stopped, so that it is surely still open."""
    stream = server.stream("My", **LONG)
    first = next(stream)
    [busy] = eventually(lambda: [w for w in server.stats()["workers"] if w["active_requests"]])
    (worker := psutil.Process(busy["pid"])).suspend()
    return worker, lambda: "".join(event["token"] for event in [first, *stream])


def test_workers_are_children_of_actors_and_give_the_local_answer(ray, expected):
    assert ray.generate("My", **LONG)["text"] == expected
    for worker in workers(ray):
        assert worker.parent().name().startswith("ray::NodeActor")
        assert "hidden" not in worker.environ().values()
    assert [each["node"] for each in ray.stats()["workers"]] == ["127.0.0.1"] * 2
    lines = [json.loads(line) for line in ray.log().splitlines() if "(pid=" not in line]
    assert sum(line["event"] == "model loaded" for line in lines) == 2


def test_the_private_cluster_is_closed_to_others_and_reports_to_nobody(ray):
    family = list(filter(alive, ray.descendants()))
    links = [link for process in family for link in process.net_connections()]
    assert {link.laddr.ip.removeprefix("::ffff:") for link in links} <= {"127.0.0.1", "::1"}
    assert not any("dashboard.py" in " ".join(process.cmdline()) for process in family)
    [store] = [process for process in family if process.name() == "gcs_server"]
    assert store.environ()["RAY_USAGE_STATS_ENABLED"] == "0"
    [port] = [link.laddr.port for link in store.net_connections() if link.status == "LISTEN"]
    ask = f"import ray; ray._raylet.GcsClient('127.0.0.1:{port}').get_all_node_info()"
    outsider = subprocess.run([sys.executable, "-c", ask], capture_output=True, text=True)
    assert outsider.returncode and "uthentication" in outsider.stderr


def test_the_tap_sees_both_ways_over_tcp(ray):
    with contextlib.closing(Tap(RunFolder(ray.port))) as tap:
        seen = set()

        def both_ways():
            ray.generate("My", max_tokens=1)
            seen.update((each.sender[:6], each.type, each.dropped) for each in tap.take())
            return {("schedu", "Step", 0), ("worker", "StepResult", 0)} <= seen

        eventually(both_ways)


def assert_replaced(server, worker, cause):
    eventually(lambda: not alive(worker))
    eventually(lambda: all(each["status"] == "ready" for each in server.stats()["workers"]), 120)
    assert any(cause in (each["last_error"] or "") for each in server.stats()["workers"])


def test_a_stream_outlives_its_worker(ray, expected):
    worker, finish = held_stream(ray)
    worker.kill()
    assert finish() == expected
    assert_replaced(ray, worker, "was killed by SIGKILL")


def test_a_stream_outlives_its_actor(ray, expected):
    worker, finish = held_stream(ray)
    worker.parent().kill()
    worker.resume()
    assert finish() == expected
    assert_replaced(ray, worker, "Ray lost worker")


def test_a_node_that_falls_silent_is_used_again_if_there_is_no_other(ray, expected):
    worker, finish = held_stream(ray)
    (actor := worker.parent()).suspend()
    assert finish() == expected
    eventually(lambda: any(each["status"] == "loading" for each in ray.stats()["workers"]))
    for process in (actor, worker):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()
    assert_replaced(ray, worker, "sent no heartbeat")


def test_a_snapshot_outlives_a_resize_and_a_swap(ray, tiny_llama, state_dir):
    def cached():
        reply = ray.generate(tiny.ids(100), max_tokens=9, seed=1, logprobs=0)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"]

    (_, choices), old = cached(), workers(ray)
    assert ray.change("POST", "cache/save", name="ray")["tokens"] >= 96
    assert (state_dir / "snapshots/ray.kv").stat().st_mode & 0o777 == 0o600
    ray.change("PUT", "workers", count=1)
    ray.change("PUT", "model", model=str(tiny_llama))
    assert not any(map(alive, old)) and ray.stats()["cache"]["used_bytes"] == 0
    ray.change("POST", "cache/load", name="ray")
    assert cached() == (96, choices)
    assert ray.admin("POST", "cache/load", {"name": "absent"})[0] == 404


def test_a_drain_finishes_the_stream_and_then_the_cluster_is_gone(ray, expected):
    [folder] = {
        found[1]
        for process in filter(alive, ray.descendants())
        if (found := re.search(r"(/[^ =]+)/session_", " ".join(process.cmdline())))
    }
    worker, finish = held_stream(ray)
    ray.process.send_signal(signal.SIGTERM)
    eventually(lambda: not ray.healthy())
    worker.resume()
    assert finish() == expected
    assert ray.assert_gone() == 0 and not Path(folder).exists()


def test_a_cluster_that_is_not_there_stops_the_start(tiny_llama):
    nowhere = f"127.0.0.1:{free_port()}"
    with Server("--model", tiny_llama, "--launcher=ray", f"--ray-address={nowhere}") as server:
        assert server.assert_gone() == 1
        assert f"cannot join the Ray cluster at {nowhere}" in server.log()


def test_a_node_with_other_code_under_the_same_version_is_refused(tiny_llama, tmp_path):
    theirs = shutil.copytree(ROOT / "minivllm", tmp_path / "node/minivllm")
    with (theirs / "worker/model_runner.py").open("a") as source:
        source.write("# a later commit\n")
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "if any(word.endswith('default_worker.py') for word in sys.orig_argv):\n"
        f"    sys.path.insert(0, {str(theirs.parent)!r})\n"
    )
    env = {"PYTHONPATH": str(tmp_path)}
    with Server("--model", tiny_llama, "--launcher=ray", env=env) as server:
        assert server.assert_gone() == 1
        assert "install the same code on every node" in server.log()
