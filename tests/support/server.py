"""A real server for tests: real processes, real sockets, on a free loopback port."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from minivllm.loader.prepare import prepare
from minivllm.supervisor import SUPERVISED, VARIABLE
from minivllm.wire.folder import RunFolder

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
ALL_THREADS = {"MINIVLLM_THREADS": ""}  # the default, in place of the tests' one


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def eventually(condition, seconds=30):
    """The limit only keeps a broken run from hanging; it measures nothing."""
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, "the condition never held"
        time.sleep(0.02)
    return value


def alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def events(response):
    for line in response:
        if line.startswith(b"data: "):
            yield "[DONE]" if line.strip() == b"data: [DONE]" else json.loads(line[6:])


def describe_now(model):
    """Here transformers is imported already, which saves a server the seconds that it takes."""
    prepare(1, str(model), None, Path(os.environ["MINIVLLM_STATE_DIR"]))


class Client:
    def __init__(self, port):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.headers = {}

    def send(self, path, body=None, headers=None, method=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        method = method or ("GET" if body is None else "POST")
        connection.request(method, path, data, self.headers | (headers or {}))
        return connection

    def open(self, path, body=None, headers=None, method=None):
        """Closing the response closes its connection."""
        return self.send(
            path, body, {"Connection": "close", **(headers or {})}, method
        ).getresponse()

    def call(self, path, body=None, **more):
        with self.open(path, body, **more) as response:
            return response.status, json.loads(response.read())

    def generate(self, prompt, **fields):
        status, reply = self.call("/generate", {"prompt": prompt, **fields})
        assert status == 200, reply
        return reply

    def stream(self, prompt, path="/generate", **fields):
        with self.open(path, {"prompt": prompt, "stream": True, **fields}) as response:
            assert response.status == 200, response.read()
            yield from events(response)

    def admin_headers(self):
        return {"Authorization": f"Bearer {RunFolder(self.port).admin_key()}"}

    def admin(self, method, path, body):
        return self.call(f"/admin/{path}", body, method=method, headers=self.admin_headers())

    def change(self, method, path, **fields):
        status, reply = self.admin(method, path, fields)
        assert status == 200, reply
        return reply

    def stats(self):
        return self.call("/server/stats")[1]

    def healthy(self):
        with contextlib.suppress(ConnectionError):
            return self.call("/health")[0] == 200
        return False

    def settled(self):
        """Wait for a snapshot, taken after now, in which nothing is running."""
        began = time.monotonic()

        def idle():
            asked, stats = time.monotonic(), self.stats()
            busy = stats["active_requests"] + stats["queue_depth"] + stats["active_batches"]
            return asked - stats["age_s"] > began and not busy + stats["open_replies"] and stats

        return eventually(idle)


class Server(Client):
    def __init__(self, *flags, honcho=False, env=None, port=None, before=(), cwd=None):
        super().__init__(port or free_port())
        self.folder = RunFolder(self.port).path
        for model in (flag for flag in flags if isinstance(flag, Path)):
            describe_now(model)
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self._known = set()
        serve = [sys.executable, "-m", "minivllm", "serve", *flags]
        command = [BIN / "honcho", "start"] if honcho else serve
        self.process = subprocess.Popen(
            [*before, *command],
            env=os.environ
            | {"MINIVLLM_PORT": str(self.port), "VIRTUAL_ENV": sys.prefix}
            | (env or {}),
            cwd=cwd or (ROOT if honcho else tempfile.gettempdir()),
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.descendants()
        for _ in range(2):
            self.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(5)
        for process in filter(alive, self._known):
            process.kill()
        self.process.kill()
        self._log.close()

    def log(self):
        return Path(self._log.name).read_text()

    def wait_until_ready(self):
        eventually(lambda: "is ready at" in self.log() or self.process.poll() is not None, 600)
        assert self.process.poll() is None, self.log()
        self.descendants()
        return self

    def descendants(self):
        if self.process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._known |= set(psutil.Process(self.process.pid).children(recursive=True))
        return self._known

    def find(self, name):
        """A stage or a child of the executor, by the last word of its command line."""
        for process in filter(alive, self.descendants()):
            with contextlib.suppress(psutil.NoSuchProcess):
                named = process.cmdline()[-1:] == [name]
                if named and (name not in SUPERVISED or VARIABLE in process.environ()):
                    return process
        return None

    def press_ctrl_c(self):
        self.descendants()
        os.killpg(self.process.pid, signal.SIGINT)

    def assert_gone(self):
        """No process, socket file or listener is left. Returns the exit code."""
        code = self.process.wait(60)
        eventually(lambda: not any(map(alive, self._known)))
        assert not self.folder.exists(), list(self.folder.iterdir())
        socket.create_server(("127.0.0.1", self.port)).close()
        assert "Traceback" not in self.log(), self.log()
        return code
