"""Measure what the KV cache saves, and how soon tokens reach a client.

usage: python -m tools.benchmark [flags for the server]
"""

import contextlib
import random
import statistics
import sys
import time
from collections import defaultdict

from minivllm import LLM, SamplingParams
from minivllm.tap.listener import Tap
from minivllm.wire.folder import RunFolder
from tools.harness import Served, serve, stream_all

CACHE_TOKENS = 256


def kv_cache() -> None:
    """Both sides use the same kernels. Recomputing sends all the text again for each token."""
    llm = LLM("gpt2", prefix_cache_mb=0, log_level="warning")
    prompt = [7454, 2402, 257, 640]  # "Once upon a time"

    def greedy(tokens: list[int], count: int) -> list[int]:
        params = SamplingParams(max_tokens=count, temperature=0, ignore_eos=True)
        return llm.generate(tokens, params)[0].token_ids

    greedy(prompt, CACHE_TOKENS)  # so that neither side pays for first touches of memory
    began = time.perf_counter()
    cached = greedy(prompt, CACHE_TOKENS)
    middle = time.perf_counter()
    recomputed: list[int] = []
    while len(recomputed) < CACHE_TOKENS:
        recomputed += greedy(prompt + recomputed, 1)
    fast, slow = middle - began, time.perf_counter() - middle
    if cached != recomputed:
        sys.exit("the tokens differ with and without the KV cache")
    print(
        f"gpt2, {CACHE_TOKENS} tokens: {fast:.1f} s with the KV cache, {slow:.1f} s recomputing "
        f"({slow / fast:.1f}x), the same tokens"
    )


def prompt_of(length: int) -> list[int]:
    return [random.randrange(300, 20_000) for _ in range(length)]


def first_token(server: Served) -> None:
    replies = [stream_all(server.port, [(prompt_of(16), 1)])[0] for _ in range(100)]
    report("first token of 16", [reply.arrivals[0] - reply.sent_at for reply in replies])


def delivery(server: Served, clients: int, tokens: int) -> None:
    """From the worker's stamp on a step's samples, read from the tap, to each token's arrival."""
    sampled = defaultdict(list)
    with contextlib.closing(Tap(RunFolder(server.port))) as tap:
        messages = (message for batch in iter(tap.take, None) for message in batch)
        next(each for each in messages if each.type == "Heartbeat")  # the tap has the worker
        replies = stream_all(server.port, [(prompt_of(32), tokens) for _ in range(clients)])
        while sum(map(len, sampled.values())) < clients * tokens:
            if (message := next(messages)).dropped:
                sys.exit("the tap dropped messages")
            if message.type == "StepResult":
                for sequence_id in message.body["tokens"]:
                    sampled[sequence_id].append(message.body["sampled_at"])
    pairs = (pair for r in replies for pair in zip(sampled[f"{r.id}/0"], r.arrivals, strict=True))
    report(f"sample to client, {clients} at once", [end - start for start, end in pairs])


def report(title: str, seconds: list[float]) -> None:
    cuts = statistics.quantiles(seconds, n=100, method="inclusive")
    print(f"{title}: median {1000 * cuts[49]:.1f} ms, p99 {1000 * cuts[98]:.1f} ms")


if __name__ == "__main__":
    with serve("--speculation=off", *sys.argv[1:]) as served:
        first_token(served)
        delivery(served, clients=1, tokens=1000)
        delivery(served, clients=32, tokens=200)
    kv_cache()
