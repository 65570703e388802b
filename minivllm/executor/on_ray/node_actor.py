"""The Ray actor, which runs a worker as its own child, just as the executor does on one machine.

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
from minivllm.settings.sources import PREFIX
from minivllm.wire import codec
from minivllm.wire import messages as m


def installed_code() -> str:
    """Return the version and a hash of the sources, as installs from git may share a version."""
    sources = sorted(Path(__file__).parents[2].rglob("[!.]*.py"))
    text = "".join(source.read_text("utf-8") for source in sources)  # with any line endings
    return f"{__version__} ({hashlib.sha256(text.encode()).hexdigest()[:8]})"


class NodeActor:
    """Takes and returns messages as msgpack frames, and lines of the worker's log as text."""

    def __init__(self) -> None:
        self._process: Process | None = None
        self._events: queue.SimpleQueue[str | bytes] = queue.SimpleQueue()

    def version(self) -> str:
        return installed_code()

    def start(self, frame: bytes, settings: dict[str, str]) -> None:
        spawn = codec.decode(frame)
        assert isinstance(spawn, m.Spawn)
        spawn = replace(spawn, host=ray.util.get_node_ip_address())
        # Of the node's own settings, only its state folder applies.
        ignored = {name for name in os.environ if name.startswith(PREFIX)} - {f"{PREFIX}STATE_DIR"}
        environment = {name: os.environ[name] for name in os.environ.keys() - ignored} | settings
        reader, writer = os.pipe()
        self._process = Process(spawn, environment, writer)
        os.close(writer)
        threading.Thread(target=self._follow, args=(self._process, reader), daemon=True).start()

    def next_event(self) -> str | bytes:
        """Wait for a `Spawned` if the worker gets so far, a log line, or at last an `Exited`."""
        return self._events.get()

    def kill(self) -> None:
        if self._process:
            self._process.kill()

    def _follow(self, process: Process, log: int) -> None:
        (copier := threading.Thread(target=self._copy_log, args=(log,), daemon=True)).start()
        if isinstance(outcome := process.start(), m.Spawned):
            self._events.put(codec.encode(outcome))
            outcome = process.wait()
        copier.join(1)
        self._events.put(codec.encode(outcome))

    def _copy_log(self, log: int) -> None:
        with open(log, errors="replace") as lines:
            for line in lines:
                self._events.put(line)
