"""Measure the throughput that a tap and a scraper of /metrics take from a server.

usage: python -m tools.watching [ROUNDS] [flags for the server]

Rounds of one workload run with and without the watchers in turn. A shared machine's drift can hide
2%, so the watchers' share of the cores' time, which is steadier, is given too.
"""

import asyncio
import contextlib
import signal
import statistics
import subprocess
import sys
import threading
import time
import timeit
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import psutil

from minivllm.bench.client import BenchClient
from minivllm.bench.load import PRESETS, Target, Workload, run_round
from minivllm.frontend.outcomes import Outcomes
from minivllm.utils import host
from tools.harness import Served, serve, stage_seconds

SCRAPE_INTERVAL = 1.0  # seconds: more often than is usual


@contextlib.contextmanager
def watchers(server: Served) -> Iterator[psutil.Process]:
    """A tap that formats every message, and a scraper."""
    done = threading.Event()

    def scrape() -> None:
        while not done.wait(SCRAPE_INTERVAL):
            with server.open("GET", "/metrics") as response:
                response.read()

    command = [sys.executable, "-m", "minivllm", "tap", "--all", f"--port={server.port}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as tap:
        assert tap.stdout
        next(line for line in tap.stdout if b"Heartbeat" in line)  # the tap has reached the worker
        for target in (scrape, tap.stdout.read):
            threading.Thread(target=target).start()
        try:
            yield psutil.Process(tap.pid)
        finally:
            done.set()
            tap.send_signal(signal.SIGINT)
            tap.wait()


def measure(server: Served, workload: Workload, *others: psutil.Process) -> tuple[float, float]:
    """Tokens a second, and the share of the cores that went to all but the worker."""

    def spent() -> float:
        return sum(stage_seconds(server).values()) + sum(sum(p.cpu_times()[:2]) for p in others)

    model = server.stats()["workers"][0]["model"]
    target = Target("", BenchClient(f"http://127.0.0.1:{server.port}", None, 600), model)
    time.sleep(0.3)
    before = spent()
    done = asyncio.run(run_round(target, workload, workload.bodies(), lambda: None))
    if errors := [each.error for each in done.requests if each.error]:
        sys.exit(errors[0])
    rate = sum(each.output_tokens for each in done.requests) / done.seconds
    return rate, (spent() - before) / done.seconds / host.usable_cores()


def compare(server: Served, workload: Workload, rounds: int) -> None:
    losses = []
    shares = []
    measure(server, workload)
    for number in range(rounds):
        found = {}
        for watched in (number % 2, 1 - number % 2):
            with watchers(server) if watched else contextlib.nullcontext() as tap:
                found[watched] = measure(server, workload, *filter(None, [tap]))
        losses.append(1 - found[1][0] / found[0][0])
        shares.append(found[1][1] - found[0][1])
    error = statistics.stdev(losses) / rounds**0.5
    print(
        f"{workload.name}: {statistics.fmean(losses):.1%} of throughput lost (standard error "
        f"{error:.1%}); watching took {statistics.fmean(shares):.1%} of the cores' time"
    )


def counting() -> None:
    """Time the counting for /metrics. It cannot be switched off, so both sides above have it."""
    outcomes = Outcomes(None)
    reply: Any = SimpleNamespace(token_at={0: 0.0})
    seconds = timeit.timeit(lambda: outcomes.token(reply, 0, 1.0), number=10**6)
    print(f"counting for /metrics takes {seconds:.2f} microseconds a token")


if __name__ == "__main__":
    flags = sys.argv[1:]
    count = max(2, int(flags.pop(0))) if flags and flags[0].isdecimal() else 20
    with serve(*flags) as served:
        for name in ("solo", "crowd"):
            compare(served, PRESETS[name], count)
    counting()
