"""Measure how long streams pause when a process is lost, and what supervision takes.

usage: python -m tools.pauses [ROUNDS] [flags for the server]
"""

import itertools
import os
import signal
import statistics
import sys
import threading
import time

import psutil

from minivllm.supervisor import SUPERVISED
from tools.harness import Served, serve, stream_all

STREAMS, PROMPT, REPLY = 8, 256, 100


def pid_of(server: Served, name: str) -> int:
    stats = server.stats()
    pid: int = stats["workers"][0]["pid"] if name == "worker" else stats["stages"][name]["pid"]
    return pid


def longest_pause(server: Served, name: str, number: signal.Signals) -> float:
    pid = pid_of(server, name)
    before = server.stats()["totals"]["generated_tokens"]
    # These two stop no stream until they are replaced, so the streams must last until then.
    unnoticed = name in ("tokenizer", "executor") and number == signal.SIGSTOP

    def strike() -> None:
        while server.stats()["totals"]["generated_tokens"] < before + 20 * STREAMS:
            time.sleep(0.05)
        os.kill(pid, number)

    threading.Thread(target=strike).start()
    work = [([1000 + n] * PROMPT, REPLY * (8 if unnoticed else 1)) for n in range(STREAMS)]
    streams = stream_all(server.port, work)
    assert pid_of(server, name) != pid
    return max(b - a for each in streams for a, b in itertools.pairwise(each.arrivals))


def supervision(server: Served) -> None:
    supervisors = [
        psutil.Process(psutil.Process(pid_of(server, name)).ppid()) for name in SUPERVISED
    ]
    memory = [each.memory_full_info() for each in supervisors]
    before, began = sum(sum(each.cpu_times()[:2]) for each in supervisors), time.time()
    stream_all(server.port, [([n] * 64, 200) for n in range(100, 132)])
    share = (sum(sum(each.cpu_times()[:2]) for each in supervisors) - before) / (
        time.time() - began
    )
    rss, pss = (sum(getattr(each, kind) for each in memory) / 1e6 for kind in ("rss", "pss"))
    print(f"supervisors: {rss:.0f} MB RSS, {pss:.0f} MB PSS, {share:.2%} of a core in a crowd")


if __name__ == "__main__":
    rounds = int(sys.argv[1]) if sys.argv[1:] else 3
    with serve(*sys.argv[2:]) as served:
        supervision(served)
        for victim in (*SUPERVISED, "worker"):
            for sent in (signal.SIGKILL, signal.SIGSTOP):
                pauses = [longest_pause(served, victim, sent) for _ in range(rounds)]
                median = statistics.median(pauses)
                print(f"{sent.name} to the {victim}: {median:.2f} s, at most {max(pauses):.2f}")
