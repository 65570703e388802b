"""Serve from two Ray nodes, lose one under load in each way, and compare every reply.

    sudo .venv/bin/python -m tools.two_nodes

The nodes are network namespaces of its own, joined by one link and to nothing else. The second
cannot see the first one's files. The exit status is 1 if any reply is lost or changed.
"""

import contextlib
import functools
import json
import os
import random
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from pathlib import Path
from typing import Any

from minivllm.loader.prepare import prepare
from minivllm.settings import EngineSettings
from tools.harness import Served, serve, stream_all
from tools.mixed_requests import make_work, send_all

HEAD, OTHER = "10.77.0.1", "10.77.0.2"
APART = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
RAY_START = [
    str(Path(sys.executable).with_name("ray")),
    "start",
    "--block",
    "--disable-usage-stats",
]
REQUESTS = 96
CLIENTS = 16


def shell(command: str) -> None:
    subprocess.run(command, shell=True, check=True, stdout=subprocess.DEVNULL)


def until(condition: Callable[[], Any]) -> float:
    began = time.monotonic()
    while not condition():
        if time.monotonic() - began > 240:
            sys.exit("nothing happened for 4 minutes")
        time.sleep(0.05)
    return round(time.monotonic() - began, 1)


def make_home(home: Path) -> Path:
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks a cloud's metadata service
    return home


class Node:
    """The second node. Ray puts a worker where the most CPUs are free; the head has 2."""

    def __init__(self, home: Path, cpus: int) -> None:
        hide = f"mount -t tmpfs none {os.environ['HOME']}; echo; read go"
        start = [*RAY_START, f"--address={HEAD}:6379", f"--node-ip-address={OTHER}"]
        start.append(f"--num-cpus={cpus}")
        self._process = subprocess.Popen(
            [*APART, "sh", "-c", f'{hide}; exec "$@" >/dev/null', "sh", *start],
            env=os.environ | {"HOME": str(home)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._process.stdout and self._process.stdin
        self._process.stdout.readline()
        shell(f"ip link add near type veth peer name far netns {self._process.pid}")
        shell(f"ip link set near up && ip route add {OTHER} dev near")
        self.run(f"ip link set lo up && ip address add {OTHER}/24 dev far && ip link set far up")
        self._process.stdin.close()
        self.run('until ss -tnp | grep -q "raylet"; do sleep 0.2; done; sleep 5')

    def run(self, command: str) -> None:
        shell(f"nsenter --target {self._process.pid} --net sh -c '{command}'")

    def kill(self) -> None:
        self._process.kill()  # and with it, all in its namespace

    def cut(self) -> None:
        self.run("ip link set far down")

    def blink(self) -> None:
        self.run("ip link set far down; sleep 1; ip link set far up")

    def remove(self) -> None:
        self.kill()
        self._process.wait()
        subprocess.run(["ip", "link", "delete", "near"], stderr=subprocess.DEVNULL)


def trial(server: Served, fault: Callable[[], None], work: list[Any], expected: list[Any]) -> Any:
    def far_worker() -> Any:
        return next((w for w in server.stats()["workers"] if w["node"] == OTHER), None)

    def strike(index: int) -> None:
        if index == REQUESTS // 3:
            until(lambda: far_worker()["active_requests"])
            report["running there"] = far_worker()["active_requests"]
            fault()

    report: dict[str, Any] = {"nodes": [each["node"] for each in server.stats()["workers"]]}
    with ThreadPoolExecutor(1) as pool:  # long streams, which show the pause
        timed = pool.submit(stream_all, server.port, [("a", 600), ("b", 600)], priority="high")
        replies = send_all(server, work, CLIENTS, strike)
        gaps = (b - a for each in timed.result() for a, b in pairwise(each.arrivals))
    until(lambda: all(each["status"] == "ready" for each in server.stats()["workers"]))
    return report | {
        "longest pause": round(max(gaps), 1),
        "errors": [each["last_error"] for each in server.stats()["workers"] if each["restarts"]],
        "lost": [reply for reply in replies if "error" in reply],
        "changed": [at for at, r in enumerate(replies) if "error" not in r and r != expected[at]],
    }


def check_snapshot(server: Served) -> None:
    saved = server.admin("POST", "/admin/cache/save", {"name": "both"})["tokens"]
    if not 0 < saved == server.admin("POST", "/admin/cache/load", {"name": "both"})["tokens"]:
        sys.exit("a snapshot did not come back whole")


def start_head(model_folder: str) -> str:
    """Returns the model's URL."""
    shell(f"ip link set lo up && ip address add {HEAD}/32 dev lo")
    flags = ["--head", f"--node-ip-address={HEAD}", "--num-cpus=2", "--include-dashboard=false"]
    subprocess.Popen([*RAY_START, *flags], stdout=subprocess.DEVNULL)
    SimpleHTTPRequestHandler.log_message = lambda *_: None
    files = functools.partial(SimpleHTTPRequestHandler, directory=model_folder)
    web = ThreadingHTTPServer((HEAD, 0), files)
    threading.Thread(target=web.serve_forever, daemon=True).start()
    until(lambda: not socket.socket().connect_ex((HEAD, 6379)))
    return f"http://{HEAD}:{web.server_port}"


def inside(model_folder: str, scratch: Path) -> int:
    os.environ |= {"HOME": str(make_home(scratch / "head")), "RAY_TMPDIR": str(scratch)}
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex()
    os.environ.pop("XDG_CACHE_HOME", None)
    model = f"--model={start_head(model_folder)}"
    home = make_home(scratch / "other")
    work = make_work(REQUESTS, random.Random(0), 32)
    failed = False
    with serve(model) as server:
        expected = send_all(server, work, CLIENTS)
    for workers, fault in ((1, "cut"), (1, "kill"), (2, "cut"), (2, "kill"), (2, "blink")):
        with contextlib.ExitStack() as cleanup:
            cleanup.callback((node := Node(home, 4 // workers)).remove)
            flags = ("--launcher=ray", f"--ray-address={HEAD}:6379", f"--workers={workers}")
            server = cleanup.enter_context(serve(model, *flags, "--threads=1"))
            report = trial(server, getattr(node, fault), work, expected)
            check_snapshot(server)
        print(f"{fault}, {workers} worker(s): {json.dumps(report)}", flush=True)
        failed |= bool(report["lost"] or report["changed"])
    return int(failed)


def main() -> int:
    if sys.argv[1:2] == ["inside"] and os.getpid() == 1:
        return inside(sys.argv[2], Path(sys.argv[3]))
    settings = EngineSettings()
    folder = Path(prepare(1, settings.model, None, settings.state_dir).weight_files[0]).parent
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        again = [sys.executable, "-m", "tools.two_nodes", "inside", folder, scratch]
        return subprocess.run([*APART, *again]).returncode


if __name__ == "__main__":
    sys.exit(main())
