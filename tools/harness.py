"""For the benchmarks: a real server on a free loopback port, and a light streaming client."""

import asyncio
import contextlib
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path
from typing import Any

import psutil

from minivllm.wire.folder import RunFolder

PATIENCE = 600  # seconds of silence after which a reply counts as lost


@dataclass(frozen=True)
class Served:
    port: int
    pid: int

    def open(self, method: str, path: str, body: Any = None, key: str = "") -> HTTPResponse:
        """Closing the response closes its connection."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        headers = {"Connection": "close", "Authorization": f"Bearer {key}"}
        connection.request(method, path, body and json.dumps(body), headers)
        return connection.getresponse()

    def stats(self) -> Any:
        return self.admin("GET", "/admin/stats")

    def admin(self, method: str, path: str, body: Any = None) -> Any:
        with self.open(method, path, body, RunFolder(self.port).admin_key() or "") as response:
            if response.status != 200:
                raise RuntimeError(f"{path} answered {response.read()!r}")
            return json.load(response)


@dataclass(frozen=True)
class Streamed:
    id: str
    sent_at: float  # Unix time, as are the arrivals
    arrivals: list[float]  # one for each token


@contextlib.contextmanager
def serve(*flags: str) -> Iterator[Served]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "minivllm", "serve", "--drain-timeout-s=0", f"--port={port}"]
    with (
        tempfile.NamedTemporaryFile() as file,
        subprocess.Popen([*command, *flags], stdout=file, stderr=file) as process,
    ):
        try:
            log = Path(file.name)
            while "is ready at" not in log.read_text():
                if process.poll() is not None:
                    raise RuntimeError(f"the server did not start:\n{log.read_text()[-3000:]}")
                time.sleep(0.1)
            yield Served(port, process.pid)
        finally:
            process.terminate()
            if "Traceback" in (text := Path(file.name).read_text()):
                print(text[text.index("Traceback") :][:3000], file=sys.stderr)


def stage_seconds(server: Served) -> dict[str, float]:
    """The CPU time of each stage so far, which leaves out the workers."""
    stages = {name: psutil.Process(each["pid"]) for name, each in server.stats()["stages"].items()}
    entries = psutil.Process(server.pid).children()
    stages["frontend"] = next(each for each in entries if each.cmdline()[-1] == "frontend")
    return {name: sum(process.cpu_times()[:2]) for name, process in stages.items()}


async def stream(port: int, prompt: str | list[int], max_tokens: int, **fields: Any) -> Streamed:
    fields |= {"prompt": prompt, "max_tokens": max_tokens, "stream": True, "ignore_eos": True}
    body = json.dumps(fields).encode()
    sent_at = time.time()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = f"POST /generate HTTP/1.1\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
    writer.write(head.encode() + body)
    arrivals = list[float]()
    received = b""
    while data := await reader.read(1 << 16):
        received += data
        arrivals += [time.time()] * data.count(b"}\n\n")  # an event ends so; a comment does not
    writer.close()
    if received.count(b'"token":') != max_tokens:
        raise RuntimeError(f"the reply is short of {max_tokens} tokens: {received[-500:]!r}")
    last = json.loads(received.rsplit(b"data: ", 1)[1].splitlines()[0])
    return Streamed(last["id"], sent_at, arrivals[-max_tokens:])


def stream_all(port: int, work: list[tuple[Any, int]], **fields: Any) -> list[Streamed]:
    """Send every (prompt, max_tokens) at once."""

    async def together() -> list[Streamed]:
        return await asyncio.gather(*(stream(port, *each, **fields) for each in work))

    return asyncio.run(together())
