"""Kill and freeze a real server's stages and workers under load, and compare every reply.

    python tools/chaos.py

The same seeded requests first go to a server that is left in peace. The exit status is 1 if any
reply is missing or differs from that one's in a token, a logprob, a count or a bit of an embedding,
or if a process, a socket file or a KV block is left over.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

if not __package__:
    sys.path.insert(0, str(Path(__file__).parents[1]))

from minivllm.utils.process import has_ended
from minivllm.wire.folder import RunFolder
from tools.harness import PATIENCE, serve
from tools.mixed_requests import Json, Work, ask, make_work, send_all

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# How often each is struck. The last two take longest to come back.
VICTIMS = {"tokenizer": 5, "scheduler": 5, "detokenizer": 5, "executor": 1, "worker": 1}
FLAGS = ("--workers=2", "--threads=1", "--drain-timeout-s=300", "--max-model-len=1024")


@dataclass
class Report:
    faults: Counter[str] = field(default_factory=Counter)
    when: Counter[str] = field(default_factory=Counter)
    changes: Counter[str] = field(default_factory=Counter)
    replies: Counter[str] = field(default_factory=Counter)
    lost: list[Any] = field(default_factory=list)
    changed: list[Any] = field(default_factory=list)
    left_over: list[str] = field(default_factory=list)


@dataclass
class Life:
    """One server, from its start through rounds of faults to a drain with more of them."""

    options: argparse.Namespace
    work: list[Work]
    expected: dict[str, list[Json]]  # by model
    report: Report
    pick: random.Random

    def __post_init__(self) -> None:
        self._pool = ThreadPoolExecutor(2 * self.options.clients + 1)
        self._hit: set[int] = set()
        self._family: set[psutil.Process] = set()
        self._change: tuple[str, Future[Any]] | None = None
        self._rounds_in_change = 0
        self._model = self.options.model

    def run(self, faults: int) -> None:
        with serve("--model", self._model, *FLAGS) as server, self._pool:
            self._server = server
            while len(self._hit) < faults - 2:
                self._maybe_change()
                self._round(min(self.pick.choice([1, 2]), faults - 2 - len(self._hit)))
            self._finish_change()
            self._check_blocks()
            while len(self._hit) < faults - 1 and not self._round(2, drain=True):
                pass
        if RunFolder(server.port).path.exists():
            self.report.left_over += map(str, RunFolder(server.port).path.iterdir())
        self.report.left_over += [f"pid {p.pid}" for p in self._family if not has_ended(p.pid)]

    def _round(self, count: int, drain: bool = False) -> bool:
        """Send requests, strike among them, and send more. Return False if it could not strike."""
        stats = self._server.stats()
        if len(victims := self._choose(stats, count)) < count:
            time.sleep(0.5)
            return False
        self._family |= {*psutil.Process(self._server.pid).children(recursive=True)}
        started = threading.Semaphore(0)
        asked = self._ask(started, streams_only=drain)
        for _ in asked if drain else [0]:
            started.acquire(timeout=PATIENCE)
        if drain:
            os.kill(self._server.pid, signal.SIGTERM)
        time.sleep(self.pick.uniform(0, 0.02 if drain else 0.1))
        changing = self._change and not self._change[1].done() and self._change[0]
        when = {"two at once": count > 1, "during a drain": drain, f"during a {changing}": changing}
        when["with a reply under way"] = not all(reply.done() for _, reply in asked)
        for name, pid in victims:
            if self._strike(name, pid):
                self.report.when.update(label for label, holds in when.items() if holds)
        self._compare(asked + ([] if drain else self._ask(started)))
        return True

    def _choose(self, stats: Json, count: int) -> list[tuple[str, int]]:
        pids = {name: each["pid"] for name, each in stats["stages"].items()}
        if ready := [each for each in stats["workers"] if each["status"] == "ready"]:
            pids["worker"] = self.pick.choice(ready)["pid"]
        fresh = {name: pid for name, pid in pids.items() if pid not in self._hit}
        order = sorted(fresh, key=lambda name: self.pick.expovariate(VICTIMS[name]))
        return [(name, fresh[name]) for name in order[:count]]

    def _strike(self, name: str, pid: int) -> bool:
        frozen = self.pick.random() < self.options.freezes
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGSTOP if frozen else signal.SIGKILL)
            self._hit.add(pid)
            self.report.faults[f"{name} {'frozen' if frozen else 'killed'}"] += 1
            return True
        return False

    def _ask(self, started: threading.Semaphore, streams_only: bool = False) -> list[Any]:
        usable = [
            at for at, (_, body) in enumerate(self.work) if body.get("stream", 0) >= streams_only
        ]
        chosen = self.pick.sample(usable, self.options.clients)
        return [
            (at, self._pool.submit(ask, self._server, *self.work[at], started.release))
            for at in chosen
        ]

    def _compare(self, asked: list[tuple[int, Future[Json]]]) -> None:
        for at, future in asked:
            reply, path = future.result(), self.work[at][0]
            self.report.replies[path] += 1
            if "error" in reply:
                self.report.lost.append([at, reply["error"]])
            elif reply != (calm := self.expected[reply["model"]][at]):
                fields = [name for name in reply | calm if reply.get(name) != calm.get(name)]
                self.report.changed.append([at, path, fields])

    def _maybe_change(self) -> None:
        """A lost scheduler begins a swap anew, so after a few rounds the faults wait for it."""
        self._rounds_in_change += 1
        if self._change and not self._change[1].done() and self._rounds_in_change < 3:
            return
        self._finish_change()
        if self.report.changes and self.pick.random() > self.options.changes:
            return
        if len(self.expected) > 1 and (not self.report.changes or self.pick.random() < 0.6):
            [self._model] = self.expected.keys() - {self._model}
            kind, path, body = "swap", "/admin/model", {"model": self._model}
        else:
            kind, path, body = "resize", "/admin/workers", {"count": self.pick.randint(1, 3)}
        self._rounds_in_change = 0
        self._change = kind, self._pool.submit(self._server.admin, "PUT", path, body)

    def _finish_change(self) -> None:
        if self._change:
            self._change[1].result()
            self.report.changes[self._change[0]] += 1
            self._change = None

    def _check_blocks(self) -> None:
        give_up = time.monotonic() + 60
        while time.monotonic() < give_up:
            stats = self._server.stats()
            held = stats["cache"]["active_blocks"] + stats["active_requests"] + stats["queue_depth"]
            models = {each["model"] for each in stats["workers"]}
            if not held and models == {self._model} and stats["age_s"] < 1:
                return
            time.sleep(0.5)
        self.report.left_over.append(f"{held} blocks and requests, with workers for {models}")


def build_tiny(folder: str, seed: int) -> str:
    """A random model with SmolLM2's tokenizer and template, whose steps take little time."""
    import torch
    import transformers

    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.3}
    config = transformers.AutoConfig.from_pretrained(SMOL, **sizes, **heads)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    return folder


def run(options: argparse.Namespace) -> Report:
    work = make_work(options.requests, random.Random(options.seed), options.max_tokens)
    expected = {}
    for model in filter(None, (options.model, options.swap)):
        with serve("--model", model, *FLAGS, "--workers=1") as calm:
            expected[model] = send_all(calm, work, options.clients)
        if errors := [each for each in expected[model] if "error" in each]:
            raise RuntimeError(f"a request failed with no fault: {errors[0]}")
    report = Report()

    def live(number: int) -> None:
        faults = min(options.life, options.faults - number)
        Life(options, work, expected, report, random.Random(options.seed + number)).run(faults)
        print(report, file=sys.stderr)

    with ThreadPoolExecutor(options.servers) as pool:
        list(pool.map(live, range(0, options.faults, options.life)))
    return report


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", help="default: two tiny random ones, which are swapped")
    parser.add_argument("--swap", metavar="MODEL", help="swap between this and --model")
    numbers = {
        "faults": (1000, "in all"),
        "life": (50, "faults for each server, the last two during its drain"),
        "servers": (4, "at once, since a freeze is mostly waiting"),
        "freezes": (0.15, "their share of the faults"),
        "changes": (0.05, "the chance of a swap or a resize before each round"),
        "requests": (200, "different ones"),
        "clients": (5, "requests before each round's faults, and again after them"),
        "max-tokens": (160, "of a reply"),
        "seed": (0, "of all choices"),
    }
    for name, (default, about) in numbers.items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help=about)
    options = parser.parse_args(arguments)
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        if not options.model:
            options.model, options.swap = (build_tiny(f"{folder}/tiny-{n}", n) for n in (1, 2))
        report = run(options)
    print(json.dumps(vars(report) | {"seconds": round(time.monotonic() - began)}, indent=2))
    return int(bool(report.lost or report.changed or report.left_over))


if __name__ == "__main__":
    sys.exit(main())
