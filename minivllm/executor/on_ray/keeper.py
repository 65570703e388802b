"""The Ray actor. It runs a worker as its own child, just as the executor does on one machine.

So Ray's threads stay out of the step loop, and a worker that is frozen can still be killed.
"""

import hashlib
import os
import queue
import threading
from pathlib import Path

import ray
from msgspec.structs import replace

from minivllm import __version__
from minivllm.executor.process import Process
from minivllm.settings import without_settings
from minivllm.wire import codec
from minivllm.wire import messages as m


def installed_code() -> str:
    """Two installs from git may have one version and still differ, so their sources count too."""
    sources = sorted(Path(__file__).parents[2].rglob("[!.]*.py"))
    text = "".join(source.read_text("utf-8") for source in sources)  # with any line endings
    return f"{__version__} ({hashlib.sha256(text.encode()).hexdigest()[:8]})"


class Keeper:
    """Messages go in and out as msgpack frames, and lines of the worker's log as text."""

    def __init__(self) -> None:
        self._process: Process | None = None
        self._news: queue.SimpleQueue[str | bytes] = queue.SimpleQueue()

    def version(self) -> str:
        return installed_code()

    def start(self, frame: bytes, settings: dict[str, str]) -> None:
        order = codec.decode(frame)
        assert isinstance(order, m.Spawn)
        order = replace(order, host=ray.util.get_node_ip_address())
        environment = without_settings(os.environ, but="state_dir") | settings
        reader, writer = os.pipe()
        self._process = Process(order, environment, writer)
        os.close(writer)
        threading.Thread(target=self._follow, args=(self._process, reader), daemon=True).start()

    def news(self) -> str | bytes:
        """Waits for the next: a `Spawned` if it gets so far, lines, and at last an `Exited`."""
        return self._news.get()

    def kill(self) -> None:
        if self._process:
            self._process.kill()

    def _follow(self, process: Process, log: int) -> None:
        (copier := threading.Thread(target=self._copy, args=(log,), daemon=True)).start()
        if isinstance(outcome := process.start(), m.Spawned):
            self._news.put(codec.encode(outcome))
            outcome = process.wait()
        copier.join(1)
        self._news.put(codec.encode(outcome))

    def _copy(self, log: int) -> None:
        with open(log, errors="replace") as lines:
            for line in lines:
                self._news.put(line)
