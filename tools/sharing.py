"""Measure how keys and models share one server.

usage: python -m tools.sharing [ROUNDS]
"""

import asyncio
import itertools
import json
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tools.harness import Served, serve, stream, stream_all

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = "the a river stone quickly green under seven music and because it was we never".split()  # noqa: SIM905


def post(server: Served, path: str, body: Any, key: str = "") -> Any:
    with server.open("POST", path, body, key) as response:
        assert response.status == 200, response.read()
        return json.load(response)


def rate(server: Served, clients: int, tokens: int) -> float:
    work = [([random.randrange(100, 9000) for _ in range(16)], tokens) for _ in range(clients)]
    began = time.time()
    stream_all(server.port, work)
    return clients * tokens / (time.time() - began)


def idle_model(alone: Served, shared: Served, rounds: int) -> None:
    for name, clients, tokens in (("solo", 1, 64), ("crowd", 32, 16)):
        ratios = []
        for turn in range(rounds + 1):  # the first warms both up
            order = (alone, shared) if turn % 2 else (shared, alone)
            rates = {server: rate(server, clients, tokens) for server in order}
            ratios.append(rates[shared] / rates[alone])
        error = statistics.stdev(ratios[1:]) / rounds**0.5
        print(f"{name} beside an idle model: {statistics.mean(ratios[1:]):.3f} ± {error:.3f}")


def chat_beside_embeddings(server: Served) -> None:
    texts = [" ".join(random.choices(WORDS, k=random.randint(5, 200))) for _ in range(1000)]

    def embed() -> tuple[float, float]:
        time.sleep(1)
        began = time.time()
        post(server, "/v1/embeddings", {"model": "embed", "input": texts})
        return began, time.time()

    with ThreadPoolExecutor(1) as pool:
        embedding = pool.submit(embed)
        arrivals = asyncio.run(stream(server.port, "Once upon a time", 1000)).arrivals
        began, ended = embedding.result()
    gaps = [b - a for a, b in itertools.pairwise(arrivals) if began <= b and a <= ended]
    before = [b - a for a, b in itertools.pairwise(arrivals) if b < began]
    print(
        f"1,000 texts took {ended - began:.1f} s. Of a chat's gaps, {len(gaps)} fell in that: "
        f"median {1000 * statistics.median(gaps):.0f} ms, longest {1000 * max(gaps):.0f} ms; "
        f"before it, median {1000 * statistics.median(before):.0f} ms"
    )


def key_beside_a_flood(server: Served) -> None:
    flood = {"prompt": ["Once upon a time"] * 500, "max_tokens": 200, "ignore_eos": True}
    waits = []
    with server.open("POST", "/generate", flood | {"stream": True}, "flood") as events:
        started = (line for line in events if b'"choice":0' in line or b'"choice":1,' in line)
        next(started)
        time.sleep(2)
        before, began = server.stats()["totals"]["steps"], time.time()
        for number in range(15):
            sent_at = time.time()
            post(server, "/generate", {"prompt": f"{number} and", "max_tokens": 1}, "other")
            waits.append(time.time() - sent_at)
            time.sleep(0.2)
        step = (time.time() - began) / (server.stats()["totals"]["steps"] - before)
    print(
        f"during a flood of 500, another key's first token: median "
        f"{1000 * statistics.median(waits):.0f} ms, longest {1000 * max(waits):.0f} ms; "
        f"a step took {1000 * step:.0f} ms"
    )


if __name__ == "__main__":
    plain = "--speculation=off"
    with serve(plain) as one, serve(plain, f"--models=embed={EMBEDDER}") as two:
        post(two, "/v1/embeddings", {"model": "embed", "input": "Load."})
        idle_model(one, two, int(sys.argv[1]) if sys.argv[1:] else 12)
        chat_beside_embeddings(two)
        one.admin("PUT", "/admin/keys", {"keys": {"flood": "flood", "other": "other"}})
        key_beside_a_flood(one)
