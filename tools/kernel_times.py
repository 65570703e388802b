"""Time each kind of CPU kernel within typical steps, against this machine's measured limits.

usage: python -m tools.kernel_times [NAME=VALUE settings]

A kind is timed by running the step with the others switched off. A limit is the longer of its
bytes over the memory's rate and its operations over the cores' rate.
"""

import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numba import njit

from minivllm import LLM
from minivllm.kernels.batch import BLOCK_SIZE
from minivllm.kernels.cpu.matmul.tile import PANEL
from minivllm.kernels.cpu.quantized.layout import X_WORDS
from minivllm.kernels.cpu.simd import records
from minivllm.kernels.cpu.simd.machine import floats, prefetch
from minivllm.kernels.cpu.simd.memory import Arena
from minivllm.kernels.cpu.simd.vector import LANES, VNNI, fma, lane_sum, load, splat
from minivllm.kernels.quantized import GROUP
from minivllm.utils import host
from minivllm.utils.terminal import print_table

# Sequences, the tokens that each has already, how many of those they share, and each one's rows.
STEPS = {
    "1 decode": (1, 80, 0, 1),
    "4 decodes": (4, 80, 0, 1),
    "8 decodes": (8, 80, 0, 1),
    "32 decodes": (32, 100, 0, 1),
    "8 decodes, shared prefix": (8, 816, 768, 1),
    "1 decode at 4096": (1, 4096, 0, 1),
    "prefill 128 at 384": (1, 384, 0, 128),
    "prefill 128 at 2048": (1, 2048, 0, 128),
}
KINDS = {
    "products": [records.LINEAR],
    "attention": [records.ATTEND],
    "recurrent": [records.CONVOLVE, records.RECUR],
    "sampling": [records.SAMPLE],
    "others": [
        *(records.EMBED, records.NORMALIZE, records.ROUND, records.STORE_KV, records.CONCAT),
        *(records.POINTWISE, records.ROUTE, records.COMBINE),
    ],
}
WEIGHT_BYTES = {records.F32: 4, records.BF16: 2, records.F16: 2, records.INT16: 4}  # of a depth
# Over float32's: VNNI does in one instruction what otherwise takes two.
RATE_FACTOR = {records.INT16: 1 + VNNI, records.QUANTIZED: 2 + 2 * VNNI}


@njit(nogil=True)
def read(address: int, count: int) -> float:
    a = b = c = d = splat(0)
    x = floats(address)
    part = count // 4
    for at in range(0, part, LANES):
        for stream in range(4):
            prefetch(x, 4 * (stream * part + at) + 1024)
        a, b = a + load(x, at), b + load(x, part + at)
        c, d = c + load(x, 2 * part + at), d + load(x, 3 * part + at)
    return lane_sum(a + b + c + d)


@njit(nogil=True)
def multiply_add(count: int, seed: float) -> float:
    """Twelve independent chains, enough to fill the pipelines."""
    x = splat(seed)
    a, b, c, d, e, f = splat(1), splat(2), splat(3), splat(4), splat(5), splat(6)
    g, h, i, j, k, m = splat(7), splat(8), splat(9), splat(10), splat(11), splat(12)
    for _ in range(count):
        a, b, c, d = fma(x, x, a), fma(x, x, b), fma(x, x, c), fma(x, x, d)
        e, f, g, h = fma(x, x, e), fma(x, x, f), fma(x, x, g), fma(x, x, h)
        i, j, k, m = fma(x, x, i), fma(x, x, j), fma(x, x, k), fma(x, x, m)
    return lane_sum(a + b + c + d + e + f + g + h + i + j + k + m)


def seconds(work: Callable[[], object], budget: float = 0.4) -> float:
    work()
    times: list[float] = []
    while len(times) < 5 or sum(times) < budget:
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def limits(threads: int) -> tuple[float, float]:
    """Measure this machine's bytes read and float32 operations, each per second."""
    memory = Arena().zeros((threads, (1 << 27) // threads // 64 * 64))
    memory[:] = 1
    with ThreadPoolExecutor(threads) as pool:
        reading = seconds(lambda: list(pool.map(lambda r: read(r.ctypes.data, len(r)), memory)), 1)
        adding = seconds(lambda: list(pool.map(lambda _: multiply_add(10**7, 0.5), memory)), 1)
    return memory.nbytes / reading, threads * 10**7 * 12 * 2 * LANES / adding


def fill(batch: Any, recurrent: bool, sequences: int, known: int, shared: int, rows: int) -> None:
    batch.clear()
    blocks = -(-(known + rows) // BLOCK_SIZE)
    for number in range(sequences):
        table = np.arange(blocks, dtype=np.int32)
        table[shared // BLOCK_SIZE :] += number * blocks
        tables = np.stack([table] * len(batch.tables))
        if recurrent:  # a sequence has few such blocks, and none shared
            tables[-1] = np.arange(blocks) % 6 + (6 if sequences == 1 else 2) * number
        batch.add_prefill(range(500 + number, 500 + number + rows), known, tables)
        batch.add_sample(0.8 * (sequences > 8), 40, 0.95, number)


def work_of(
    table: Any, kind: str, step: tuple[int, ...], token_bytes: float
) -> tuple[float, float]:
    """Return a kind's bytes, and its operations counted as float32 ones of equal time."""
    sequences, known, shared, rows = step
    size = operations = 0.0
    for op in table[np.isin(table["kind"], KINDS[kind])]:
        if kind == "products":
            quantized = op["format"] == records.QUANTIZED
            inputs = op["x_width"] // X_WORDS * GROUP if quantized else op["depth"]
            inputs *= 2 if op["format"] == records.INT16 else 1
            weights = inputs * op["panels"] * PANEL
            each = op["block_bytes"] if quantized else PANEL * WEIGHT_BYTES[op["format"]]
            count = sequences * (rows if op["extent"] == records.TOKENS else 1)
            share = op["fanout"] / op["experts"] if op["experts"] else 1
            matrices = max(1, op["experts"]) * (1 - (1 - share) ** count)  # if routing is even
            size += matrices * op["panels"] * op["depth"] * each
            count *= op["fanout"]
            operations += 2 * weights * count / RATE_FACTOR.get(op["format"], 1)
        elif kind == "attention":
            size = token_bytes * (shared + sequences * (known + rows - shared))
            operations += 4 * op["heads"] * op["head_size"] * sequences * rows * (known + rows / 2)
    return size, operations


def main() -> None:
    if not all("=" in each and each[0] != "-" for each in sys.argv[1:]):
        sys.exit(__doc__)
    llm = LLM(
        **dict(each.split("=", 1) for each in sys.argv[1:]), device="cpu", log_level="warning"
    )
    model = llm._ring.worker.loaded.main
    for pool in model.pools:
        pool.blocks[: 70 if pool.group.states else 256] = 0x30  # small numbers, in any dtype
    token_bytes = model.layout.block_bytes / BLOCK_SIZE
    bandwidth, rate = limits(host.usable_cores())
    print(f"memory {bandwidth / 1e9:.1f} GB/s, float32 {rate / 1e9:.0f} GFLOP/s; ms (limit)")
    table = model.runner.table
    lines = []
    kinds = table["kind"].copy()
    for title, step in STEPS.items():
        fill(model.batch, bool(model.pools[-1].group.states), *step)
        cells = [f"{1000 * seconds(model.runner.start):.2f}"]
        total = 0.0
        for kind, wanted in KINDS.items():
            table["kind"] = np.where(np.isin(kinds, wanted), kinds, records.GIVEN)
            size, operations = work_of(table, kind, step, token_bytes)
            total += (limit := 1000 * max(size / bandwidth, operations / rate))
            cells.append(
                f"{1000 * seconds(model.runner.start):.2f}" + f" ({limit:.2f})" * bool(limit)
            )
        table["kind"] = kinds
        lines.append((title, f"{cells[0]} ({total:.2f})", *cells[1:]))
    print_table(("step", "whole", *KINDS), lines, names=1)


if __name__ == "__main__":
    main()
