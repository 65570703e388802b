"""Measure what the processes around the model cost, and how much they can carry.

usage: python -m tools.pipeline [step | stream | scheduling ...]
"""

import asyncio
import random
import statistics
import sys
import tempfile
import time

from minivllm.control.stage import SchedulerStage
from minivllm.utils.logs import configure_logs
from minivllm.wire import messages as m
from tests.support.simulator import tokenized_request
from tests.support.world import World
from tools.harness import Served, serve, stage_seconds

ROUNDS = 5
VOCABULARY = 256


async def drain(port: int, tokens: int) -> None:
    """The lightest of clients, since it shares the cores."""
    prompt = random.choices(range(VOCABULARY), k=4)
    body = f'{{"prompt": {prompt}, "max_tokens": {tokens}, "stream": true, "ignore_eos": true}}'
    head = f"POST /v1/completions HTTP/1.1\r\nConnection: close\r\nContent-Length: {len(body)}"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"{head}\r\n\r\n{body}".encode())
    events = (await reader.read()).count(b"data: {")
    writer.close()
    if events != tokens:
        sys.exit(f"a stream had {events} events, and not {tokens}")


def one_round(server: Served, clients: int, tokens: int) -> tuple[float, dict[str, float]]:
    """Tokens a second, and each stage's CPU milliseconds for one token of every client."""
    import uvloop

    async def together() -> None:
        await asyncio.gather(*(drain(server.port, tokens) for _ in range(clients)))

    before = stage_seconds(server)
    began = time.perf_counter()
    uvloop.run(together())
    rate = clients * tokens / (time.perf_counter() - began)
    after = stage_seconds(server)
    return rate, {name: 1000 * (after[name] - before[name]) / tokens for name in after}


def report(title: str, server: Served, clients: int, tokens: int, rounds: int) -> None:
    one_round(server, clients, 8)
    rates, costs = zip(*(one_round(server, clients, tokens) for _ in range(rounds)), strict=True)
    each = {name: statistics.median(cost[name] for cost in costs) for name in sorted(costs[0])}
    print(
        f"{title}: {statistics.median(rates):.0f} tokens/s ({min(rates):.0f}-{max(rates):.0f}); "
        f"{sum(each.values()):.2f} ms of CPU a step outside the worker "
        f"({', '.join(f'{name} {ms:.2f}' for name, ms in each.items())})"
    )


def step() -> None:
    with serve("--speculation=off") as server:
        report("the default model, 32 clients", server, 32, 256, rounds=1)


def stream() -> None:
    """The worker is a real one, with a model so small that only its bookkeeping takes time."""
    from tools.gpu.model import build
    from tools.gpu.shapes import SHAPES, Shape

    with tempfile.TemporaryDirectory() as folder:
        small = {"vocab_size": VOCABULARY, "num_attention_heads": 1, "sliding_window": 8}
        build(Shape(SHAPES["tiny"].config | small | {"model_type": "mistral"}), folder)
        flags = ("--max-batch-size=256", "--threads=1", "--device=cpu", "--queue-high=1000")
        with serve("--speculation=off", f"--model={folder}", *flags) as server:
            for clients in (32, 256):
                report(f"a tiny model, {clients} clients", server, clients, 1000, ROUNDS)


class Timed:
    """Stands in front of a scheduler stage, and adds up the time spent in it."""

    def __init__(self, stage: SchedulerStage) -> None:
        self.stage = stage
        self.cluster = stage.cluster
        self.seconds = 0.0

    def handle(self, message: m.Message, now: float) -> list[m.Outgoing]:
        self.seconds -= time.perf_counter()
        outgoing = self.stage.handle(message, now)
        self.seconds += time.perf_counter()
        return outgoing

    def flush(self, now: float) -> list[m.Outgoing]:
        self.seconds -= time.perf_counter()
        outgoing = self.stage.flush(now)
        self.seconds += time.perf_counter()
        return outgoing


def scheduling_time(queued: int, blocks: int) -> float:
    """Microseconds a step, with a pretend worker, 32 slots and a cache that keeps evicting."""
    world = World(blocks=blocks, max_batch_size=32, max_batch_tokens=256, queue_timeout_s=1e9)
    world.stage = timed = Timed(world.stage)
    [replica] = world.cluster.replicas()
    scheduler = replica.scheduler
    pick = random.Random(0)

    def request(number: int) -> m.TokenizedRequest:
        return tokenized_request(
            f"r{number}", pick.choices(range(1, 99), k=24), pick.randint(8, 24)
        )

    def run(steps: int) -> None:
        for _ in range(steps):
            sent = len(world.sequence_requests)
            numbers = range(sent, sent + queued - len(scheduler.waiting))
            world.submit(*map(request, numbers))  # together, or the queue drains as it is filled
            world.run_until(
                lambda done=replica.steps: replica.steps > done and not world.from_tokenizer
            )

    while not scheduler.cache.pool.evictions:
        run(10)
    timed.seconds = 0
    first = replica.steps
    run(1000)
    if len(scheduler.waiting) < 0.8 * queued:
        sys.exit(f"only {len(scheduler.waiting)} of {queued} requests stayed queued")
    return 1e6 * timed.seconds / (replica.steps - first)


def scheduling() -> None:
    configure_logs("warning", "text")
    sizes = ((100, 1500), (1000, 1500), (100, 15_000), (1000, 15_000))
    rounds = [[scheduling_time(*size) for size in sizes] for _ in range(ROUNDS)]
    for (queued, blocks), *times in zip(sizes, *rounds, strict=True):
        spent = statistics.median(times)
        print(f"{queued} queued, {blocks} blocks: {spent:.0f} microseconds of scheduling a step")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (step, stream, scheduling)}
    if not set(sys.argv[1:]) <= set(parts):
        sys.exit(__doc__)
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
