"""Measure streams beside clients that hold connections, stall, or send huge bodies.

python -m tools.connections [--seconds 40] [--files 1024]   # all of those at once
python -m tools.connections --each [NAME ...]               # each kind of body by itself
"""

import argparse
import contextlib
import itertools
import json
import resource
import socket
import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from http.client import HTTPConnection
from multiprocessing import get_context
from typing import Any

import psutil

from minivllm.utils.host import allow_many_files
from tools.harness import Served, serve

IDLE, STALLED, STREAMS = 10_000, 200, 4
SIZE = 7_000_000  # bytes of a large body
STALL_AFTER = 4_000_000  # bytes
MEMORY_CAP = 1 << 30  # bytes of the frontend's data, as RLIMIT_DATA counts them
HEALTH = b"GET /health HTTP/1.1\r\n\r\n"
CHAT = "/v1/chat/completions"
USER = {"role": "user", "content": "Hi"}


def filled(head: str, item: str, tail: str) -> bytes:
    return (head + ",".join([item] * (SIZE // (len(item) + 1))) + tail).encode()


def body(**fields: Any) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode()


def turns(count: int) -> list[dict[str, Any]]:
    roles = itertools.islice(itertools.cycle(("user", "assistant")), count - 1)
    return [*({"role": role, "content": "word " * 160} for role in roles), USER]


def called(arguments: str, count: int) -> bytes:
    calls = [{"id": "a", "function": {"name": "f", "arguments": arguments}}] * count
    return body(messages=[{"role": "assistant", "tool_calls": calls}, USER], max_tokens=1)


def blocks(value: Any) -> bytes:
    call = {"type": "tool_use", "id": "a", "name": "f", "input": {"a": value}}
    return body(messages=[{"role": "assistant", "content": [call]}, USER], max_tokens=1)


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * SIZE}}
# Only the last turn is left, since a prefill would lengthen the steps themselves.
CUT = {"truncation": "auto", "max_tokens": 950, "max_output_tokens": 950, "stream": True}
BODIES: dict[str, tuple[str, Callable[[], bytes]]] = {
    "3.5M ids": ("/generate", lambda: filled('{"prompt":[', "1", "]}")),
    "1.75M ids": ("/generate", lambda: body(prompt=[300] * 1_750_000)),
    "2.3M []": ("/generate", lambda: filled('{"prompt":"a","x":[', "[]", "]}")),
    "700k keys": ("/generate", lambda: body(**{f"{i:x}": 0 for i in range(700_000)})),
    "500k messages": (CHAT, lambda: filled('{"messages":[', '{"role":"user"}', "]}")),
    "[] in strings": (CHAT, lambda: called(json.dumps([[]] * 4000), 400)),
    "250k floats": ("/v1/messages", lambda: blocks([1.2345678901234567e-300] * 250_000)),
    "one text": ("/api/generate", lambda: body(model="", prompt="a\n" * (SIZE // 3))),
    "8,191 messages": (CHAT, lambda: body(messages=turns(8191), **CUT)),
    "8,191 items": ("/v1/responses", lambda: body(input=turns(8191), store=False, **CUT)),
    "an image": (CHAT, lambda: body(messages=[USER | {"content": [IMAGE]}], max_tokens=1)),
    "unused field": ("/generate", lambda: body(prompt="a", max_tokens=1, user="a" * SIZE)),
}
FURTHER: dict[str, tuple[str, Callable[[], bytes]]] = {  # these give other stages much work
    "an ordinary prompt": ("/generate", lambda: body(prompt=[301] * 850, max_tokens=1)),
    "tokenize": ("/tokenize", lambda: body(prompt="1" * 2_000_000, return_token_strs=True)),
    "detokenize": ("/detokenize", lambda: body(tokens=[300] * 1_750_000)),
    "2,048 prompts": ("/generate", lambda: body(prompt=[[300] * 850] * 2048, stream=True)),
    "allowed ids": (
        "/generate",
        lambda: body(prompt="a", n=128, max_tokens=1, allowed_token_ids=[*range(49_000)] * 5),
    ),
}


def post(port: int, path: str, data: bytes) -> tuple[int, float]:
    """Return the status, and the seconds until it came. A stream is left after its first event."""
    began = time.monotonic()
    with contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("POST", path, data)
        with connection.getresponse() as response:
            took = time.monotonic() - began
            response.readline()
            return response.status, took


def send_one(port: int, name: str) -> tuple[int, float, float]:
    path, make = (BODIES | FURTHER)[name]
    data = make()
    began = time.monotonic()
    return *post(port, path, data), began


def keep_open(port: int, count: int, start: bytes, until: float) -> int:
    """Open `count` connections that send `start`, then again as the server closes them."""
    held: list[socket.socket] = []
    opened = 0
    while time.monotonic() < until:
        held = list(filter(is_open, held))
        while len(held) < count and time.monotonic() < until:
            held.append(client := socket.create_connection(("127.0.0.1", port)))
            opened += 1
            with contextlib.suppress(ConnectionError):
                client.sendall(start)
        time.sleep(2)
    for client in held:
        client.close()
    return opened


def is_open(client: socket.socket) -> bool:
    try:
        while (data := client.recv(4096, socket.MSG_DONTWAIT)) and b'"error"' not in data:
            pass
    except BlockingIOError:
        return True
    except ConnectionError:
        pass
    client.close()
    return False


def abuse(port: int, seconds: float) -> dict[str, Any]:
    allow_many_files()
    bodies = [(name, path, make()) for name, (path, make) in BODIES.items()]
    stall = b"POST /generate HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % SIZE + b" " * STALL_AFTER
    until = time.monotonic() + seconds
    statuses: Counter[str] = Counter()
    with ThreadPoolExecutor() as pool:
        idle = [pool.submit(keep_open, port, IDLE // 2, start, until) for start in (b"", HEALTH)]
        stalled = pool.submit(keep_open, port, STALLED, stall, until)
        for name, path, data in itertools.cycle(bodies):
            if time.monotonic() > until:
                break
            statuses[f"{name}: {post(port, path, data)[0]}"] += 1
    opened = {"silent": idle[0].result(), "kept": idle[1].result(), "uploads": stalled.result()}
    return {"opened": opened, "bodies": statuses}


@contextlib.contextmanager
def streaming(server: Served) -> Iterator[list[tuple[float, float]]]:
    """Keep streams running. The list gets the end and the length of each gap between tokens."""
    gaps: list[tuple[float, float]] = []
    done = threading.Event()

    def follow(seed: int) -> None:
        fields = {"prompt": "Once", "max_tokens": 600, "ignore_eos": True, "seed": seed}
        while not done.is_set():
            with server.open("POST", "/generate", fields | {"stream": True}) as response:
                times = (time.monotonic() for line in response if b'"token"' in line)
                for count, (before, now) in enumerate(itertools.pairwise(times), 2):  # noqa: B007
                    gaps.append((now, now - before))
                    if done.is_set():
                        return
                assert response.status == 200 and count == 600, "a stream was lost"

    with ThreadPoolExecutor(STREAMS) as pool:
        streams = pool.map(follow, range(STREAMS))
        try:
            yield gaps
        finally:
            done.set()
        list(streams)


def since(gaps: list[tuple[float, float]], start: float) -> dict[str, float]:
    found = sorted(round(1000 * gap, 1) for end, gap in gaps if end > start)
    return {
        "median": statistics.median(found),
        "p99": found[len(found) * 99 // 100],
        "max": found[-1],
    }


def measure_all(server: Served, clients: ProcessPoolExecutor, seconds: float) -> None:
    family = psutil.Process(server.pid).children(recursive=True)
    frontend = next(each for each in family if each.cmdline()[-1] == "frontend")
    frontend.rlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    with streaming(server) as gaps:
        time.sleep(5)
        print("calm gaps, ms:", since(gaps, 0), flush=True)
        began = time.monotonic()
        load = clients.submit(abuse, server.port, seconds)
        memory, health = [], []
        while not load.done():
            sizes = [each.memory_info().rss >> 20 for each in (frontend, *family)]
            memory.append((sizes[0], sum(sizes[1:])))
            asked = time.monotonic()
            with server.open("GET", "/health") as response:
                assert response.status == 200
            health.append(round(1000 * (time.monotonic() - asked)))
            time.sleep(0.25)
        print("gaps under load, ms:", since(gaps, began))
    print("a new client's /health, ms:", {"median": statistics.median(health), "max": max(health)})
    step = -(-len(memory) // 5)
    for name, sizes in zip(("frontend", "all"), zip(*memory, strict=True), strict=True):
        peaks = [max(sizes[at : at + step]) for at in range(0, len(sizes), step)]
        print(f"{name}, MB: {sizes[0]} at first; the peak of each fifth of the run: {peaks}")
    print(json.dumps(load.result()))


def measure_each(server: Served, clients: ProcessPoolExecutor, names: list[str]) -> None:
    with streaming(server) as gaps:
        time.sleep(3)
        print("calm gaps, ms:", since(gaps, 0))
        for name in names or BODIES | FURTHER:
            status, took, began = clients.submit(send_one, server.port, name).result()
            time.sleep(0.5)
            longest = since(gaps, began)["max"]
            print(
                f"{name}: {status} after {took:.2f} s; the longest gap was {longest} ms", flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=40)
    parser.add_argument("--files", type=int, help="The server's hard limit on open files.")
    parser.add_argument("--each", nargs="*", choices=[*BODIES, *FURTHER])
    options = parser.parse_args()
    with ProcessPoolExecutor(1, get_context("spawn")) as clients:
        clients.submit(allow_many_files).result()  # it starts now, and keeps its own limit
        if options.files:
            resource.setrlimit(resource.RLIMIT_NOFILE, (options.files, options.files))
        with serve("--max-model-len=1024", "--speculation=off") as server:
            if options.each is None:
                measure_all(server, clients, options.seconds)
            else:
                measure_each(server, clients, options.each)


if __name__ == "__main__":
    main()
