"""Benchmark a checkpoint through HTTP and the five processes: `... speed SHAPE FOLDER [int4]`."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from tools.gpu.shapes import SHAPES, Shape
from tools.harness import Served, serve, stream_all


def ask_nvidia_smi() -> tuple[int, int] | None:
    """The MiB in use and the percentage of time busy, where it can tell."""
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    query = ["--query-gpu=memory.used,utilization.gpu", "--format=csv,noheader,nounits"]
    with contextlib.suppress(OSError, ValueError, subprocess.CalledProcessError):
        used, busy = subprocess.check_output(["nvidia-smi", f"--id={gpu}", *query]).split(b",")
        return int(used), int(busy)
    return None


@contextlib.contextmanager
def watching_the_gpu() -> Iterator[list[tuple[int, int]]]:
    samples, over = list[tuple[int, int]](), threading.Event()

    def watch() -> None:
        while not over.wait(0.2) and (sample_tokens := ask_nvidia_smi()):
            samples.append(sample_tokens)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield samples
    finally:
        over.set()


def totals(server: Served) -> dict[str, float]:
    time.sleep(0.6)  # until the snapshot has the last step
    figures: dict[str, float] = server.stats()["totals"]
    return figures


def solo(server: Served, shape: Shape, **sampling: float) -> float:
    [reply] = stream_all(server.port, [(list(range(16)), shape.solo_tokens)], **sampling)
    return shape.solo_tokens / (reply.arrivals[-1] - reply.sent_at)


def crowd(server: Served, shape: Shape, idle_mib: int | None) -> dict[str, Any]:
    work, before = shape.work(), totals(server)
    with watching_the_gpu() as samples:
        began = time.perf_counter()
        stream_all(server.port, work, temperature=0)
        seconds = time.perf_counter() - began
    added = {name: count - before[name] for name, count in totals(server).items()}
    rows = added["prefill_tokens"] + added["generated_tokens"] + added["padding_rows"]
    figures = {
        "crowd_tokens_per_s": added["generated_tokens"] / seconds,
        "padding": added["padding_rows"] / rows,
        "busy_by_events": added["busy_seconds"] / seconds,
    }
    if samples and idle_mib is not None:
        figures["busy_by_nvidia_smi"] = statistics.mean(busy for _, busy in samples) / 100
        figures["memory_bytes"] = (max(used for used, _ in samples) - idle_mib) << 20
    return figures


def main(shape: Shape, folder: str, precision: str = "") -> None:
    idle, began = ask_nvidia_smi(), time.perf_counter()
    flags = [*shape.flags, *[f"--precision={precision}"] * bool(precision)]
    with serve("--device=cuda", "--model", folder, *flags) as server:
        figures = {"start_s": time.perf_counter() - began}
        stream_all(server.port, shape.work(seed=1)[:2])
        figures["solo_tokens_per_s"] = solo(server, shape, temperature=0)
        figures["solo_sampled_tokens_per_s"] = solo(server, shape, top_k=40, top_p=0.95)
        print(json.dumps(figures | crowd(server, shape, idle[0] if idle else None)))


if __name__ == "__main__":
    main(SHAPES[sys.argv[1]], *sys.argv[2:])
