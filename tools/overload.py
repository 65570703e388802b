"""Overload a real server, and watch its memory over many requests.

python -m tools.overload
"""

import argparse
import asyncio
import contextlib
import json
import random
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import psutil

from minivllm.utils.host import allow_many_files
from tools.harness import Served, serve

PROBE_SECONDS = 10
IDLE_SECONDS = 3  # an idle worker touches some of its pool ahead of need
PREFIX_CACHE_MB = 256


async def _outcome(connection: tuple[asyncio.StreamReader, asyncio.StreamWriter], at: int) -> str:
    reader, writer = connection
    body = json.dumps({"prompt": f"{at} is a number that", "max_tokens": 16, "stream": at % 2 == 0})
    head = f"POST /generate HTTP/1.1\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
    with contextlib.closing(writer):
        try:
            writer.write((head + body).encode())
            reply = await reader.read()
        except OSError as error:
            return type(error).__name__
    status = reply[9:12].decode()
    marks = {
        "200": [b'"usage"'],
        "408": [b'"queue_timeout"'],
        "503": [b'"overloaded"', b"retry-after"],
    }
    return status if all(mark in reply for mark in marks.get(status, [b"\0"])) else f"bad {status}"


def crowd(port: int, count: int) -> Counter[str]:
    """Opens every connection, and then sends on all. Counts the clean 200s, 408s and 503s."""

    async def together() -> list[str]:
        opened = await asyncio.gather(
            *(asyncio.open_connection("127.0.0.1", port) for _ in range(count))
        )
        return await asyncio.gather(*(_outcome(each, at) for at, each in enumerate(opened)))

    allow_many_files()
    return Counter(asyncio.run(together()))


def probe_health(server: Served) -> list[float]:
    times = []
    end = time.monotonic() + PROBE_SECONDS
    while (began := time.monotonic()) < end:
        with contextlib.closing(server.open("GET", "/health")) as response:
            if response.status != 200:
                raise RuntimeError(f"/health said {response.read()!r}")
        times.append(1000 * (time.monotonic() - began))
        time.sleep(0.02)
    return times


def measure_crowd(server: Served, count: int) -> dict[str, Any]:
    with ProcessPoolExecutor(1) as other:  # or the crowd's own work would delay the probe
        probing = other.submit(probe_health, server)
        outcomes = crowd(server.port, count)
        times = probing.result()
    slowest = [round(each) for each in sorted(times)[-3:]]
    health = {"median_ms": round(statistics.median(times), 1), "slowest_ms": slowest}
    return {"outcomes": outcomes, "health": health}


def measure_memory(server: Served, count: int) -> dict[str, list[int]]:
    """Each process's resident MB once the cache is full, and after each fifth of the requests."""

    def one(seed: int) -> None:
        prompt = random.Random(seed).choices(range(100, 300), k=33)
        path, body = "/generate", {"prompt": prompt, "max_tokens": 2, "stream": seed % 2 == 0}
        if seed % 10 == 1:
            path, body = "/embeddings", {"input": prompt[:8]}
        elif seed % 10 == 3:
            body["response_format"] = {"type": "json_object"}
        with contextlib.closing(server.open("POST", path, body)) as response:
            if response.status != 200 or (seed % 10 and b'"error"' in response.read()):
                raise RuntimeError(f"request {seed} failed")  # every tenth leaves without reading

    found: dict[str, list[int]] = {}
    with ThreadPoolExecutor(32) as clients:
        while not server.stats()["cache"]["evictions"]:
            list(clients.map(one, random.sample(range(count, 1 << 40), 256)))
        for part in range(6):
            time.sleep(IDLE_SECONDS)
            for process in psutil.Process(server.pid).children(recursive=True):
                if "-m" in (command := process.cmdline()) and "serve" not in command:
                    found.setdefault(command[-1], []).append(process.memory_info().rss >> 20)
            list(clients.map(one, range(part * count // 5, min(count, (part + 1) * count // 5))))
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--connections", type=int, default=3000)
    parser.add_argument("--requests", type=int, default=10_000, help="0 leaves the memory out")
    options = parser.parse_args()
    with serve("--model", options.model, f"--prefix-cache-mb={PREFIX_CACHE_MB}") as server:
        print(json.dumps(result := measure_crowd(server, options.connections)), flush=True)
        if options.requests:
            print(json.dumps({"resident_mb": measure_memory(server, options.requests)}))
    return int(not result["outcomes"].keys() <= {"200", "408", "503"})


if __name__ == "__main__":
    sys.exit(main())
