"""Measure the time until a server is ready, and the memory that it then holds.

usage: python -m tools.startup [flags for the server]

The first start has an empty `state_dir`, but the model is already downloaded.
"""

import sys
import tempfile
import time

import psutil

from tools.harness import serve

SETTLE = 5  # seconds: an idle worker touches some of its KV pool ahead of need


def measure(title: str, *flags: str) -> None:
    began = time.perf_counter()
    with serve(*flags) as server:
        ready = time.perf_counter() - began
        time.sleep(SETTLE)
        launcher = psutil.Process(server.pid)
        memory = [each.memory_full_info() for each in (launcher, *launcher.children(True))]
    resident = sum(each.rss for each in memory)
    shared_once = sum(each.pss for each in memory)
    print(
        f"{title}: ready in {ready:.1f} s; {len(memory)} processes hold {shared_once / 1e9:.2f} GB "
        f"(PSS), or {resident / 1e9:.2f} GB if shared pages count for each (RSS)",
        flush=True,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for start in ("first start", *["later start"] * 3):
            measure(start, f"--state-dir={folder}", *sys.argv[1:])
