"""Kill, freeze, resize and swap a real server's workers under load, and compare every reply.

    python tools/chaos.py

The same seeded requests first go to a server that is left in peace. The exit status is 1 if any
reply is missing or differs from that one's in a token, a logprob, a count or a bit of an embedding.
"""

import argparse
import contextlib
import http.client
import json
import os
import random
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

if not __package__:
    sys.path.insert(0, str(Path(__file__).parents[1]))

from tools.harness import Served, serve

Json = dict[str, Any]
Work = tuple[str, Json]  # a path and a body
WORDS = "the a river stone quickly green under seven music and because it was we never 天气 🎉"
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 9}, "ok": {"type": "boolean"}},
    "required": ["name", "ok"],
}


def make_work(count: int, pick: random.Random) -> list[Work]:
    def words(least: int, most: int) -> str:
        return " ".join(pick.choices(WORDS.split(), k=pick.randint(least, most)))

    stems = ["", words(40, 40) + " ", words(70, 70) + " "]
    work = list[Work]()
    schema = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
    extras = [{}, {"n": 3}, schema, schema | {"n": 2}, {"stop": [" the"], "frequency_penalty": 1}]
    for seed in range(count):
        text = pick.choice(stems) + words(1, 12)
        kind = pick.random()
        body = {"seed": seed, "max_tokens": pick.randint(4, 32), "stream": pick.random() < 0.7}
        body |= {"priority": pick.choice(["high", "normal", "normal", "low"])} | pick.choice(extras)
        body["stream_options"] = {"include_usage": True}
        if kind < 0.15:
            work.append(("/v1/embeddings", {"input": [words(1, 20), words(1, 5)]}))
        elif kind < 0.25:
            echoed = {"prompt": words(2, 20), "echo": True, "logprobs": 2}
            work.append(("/v1/completions", body | echoed))
        elif kind < 0.5:
            chat = {"messages": [{"role": "user", "content": text}], "logprobs": True}
            work.append(("/v1/chat/completions", body | chat))
        else:
            work.append(("/v1/completions", body | {"prompt": text}))
    return work


def ask(server: Served, path: str, body: Json) -> Json:
    """Return what must not change in the reply, or else the error."""
    try:
        with contextlib.closing(server.open("POST", path, body)) as response:
            text = response.read().decode()
        if not text.startswith(("data:", ":")):
            return _essence([json.loads(text)])
        *events, last = (line[6:] for line in text.splitlines() if line.startswith("data: "))
        return _essence(list(map(json.loads, events))) if last == "[DONE]" else {"error": last}
    except (OSError, ValueError, http.client.HTTPException) as error:
        return {"error": repr(error)}


def _essence(parts: list[Json]) -> Json:
    """Choices interleave, and a prompt's logprobs are cut into chunks, as the batches fall."""
    if "error" in parts[0]:
        return parts[0]
    found: dict[str, list[Any]] = {}
    for choice in (choice for part in parts for choice in part.get("choices", ())):
        for name, value in ((choice.pop("logprobs") or {}) | choice).items():
            items = value if isinstance(value, list) else [value]
            if name != "index" and value:
                found.setdefault(f"{choice['index']} {name}", []).extend(items)
    parts[-1]["usage"].pop("prompt_tokens_details", None)
    return found | {name: parts[-1].get(name) for name in ("model", "usage", "data")}


def send_all(
    server: Served, work: list[Work], clients: int, before: Callable[[int], None] = lambda _: None
) -> list[Json]:
    free = threading.Semaphore(clients)
    replies = list[Future[Json]]()
    with ThreadPoolExecutor(clients) as pool:
        for index, (path, body) in enumerate(work):
            free.acquire()
            before(index)
            replies.append(pool.submit(ask, server, path, body))
            replies[-1].add_done_callback(lambda _: free.release())
    return [reply.result() for reply in replies]


class FaultInjector:
    """Spreads faults and changes over the requests. The load waits for each, so all fall in it."""

    def __init__(self, server: Served, options: argparse.Namespace, pick: random.Random) -> None:
        self.done: Counter[str] = Counter()
        self._server = server
        self._pick = pick
        self._hit: set[int] = set()
        self._workers = 2
        self._admin = ThreadPoolExecutor(1)
        self._changes: list[tuple[str, Future[Any]]] = []
        events = ["freeze" if at % 3 == 1 else "kill" for at in range(options.faults)]
        events += ["resize"] * options.resizes
        pick.shuffle(events)
        if options.swap:
            events.insert(len(events) // 2, "swap")
        self._swap_to = options.swap
        span = options.requests - options.clients
        self._due = [(options.clients + at * span // len(events), e) for at, e in enumerate(events)]

    def before(self, index: int) -> None:
        while self._due and self._due[0][0] <= index:
            if (event := self._due.pop(0)[1]) in ("kill", "freeze"):
                self._strike(event)
            elif event == "resize":
                self._workers = self._pick.choice([n for n in (1, 2, 3) if n != self._workers])
                self._change(event, "/admin/workers", {"count": self._workers})
            else:
                self._change(event, "/admin/model", {"model": self._swap_to})
                self._keep_busy_until_switched()

    def finish(self) -> None:
        for event, change in self._changes:
            change.result()
            self.done[event] += 1

    def _change(self, event: str, path: str, body: Json) -> None:
        self._changes.append((event, self._admin.submit(self._server.admin, "PUT", path, body)))

    def _keep_busy_until_switched(self) -> None:
        """Loading takes longer than a short run's requests last, so others fill the time."""
        filler = {"prompt": "a", "max_tokens": 16, "stream": True}
        filler["stream_options"] = {"include_usage": True}
        while not self._changes[-1][1].done():
            if "error" in (reply := ask(self._server, "/v1/completions", filler)):
                raise RuntimeError(f"a request failed during the swap: {reply}")
            if reply["model"] == self._swap_to:
                return

    def _strike(self, event: str) -> None:
        while True:
            ready = [each for each in self._server.stats()["workers"] if each["status"] == "ready"]
            if fresh := [each for each in ready if each["pid"] not in self._hit]:
                victim = max(fresh, key=lambda each: each["active_requests"])
                self._hit.add(victim["pid"])
                with contextlib.suppress(ProcessLookupError):
                    os.kill(victim["pid"], signal.SIGKILL if event == "kill" else signal.SIGSTOP)
                    self.done[event] += 1
                    self.done["of those, on a busy worker"] += victim["active_requests"] > 0
                    return
            time.sleep(0.05)


def run(options: argparse.Namespace) -> Json:
    pick = random.Random(options.seed)
    work = make_work(options.requests, pick)
    expected = {}
    for model in filter(None, (options.model, options.swap)):
        with serve("--model", model) as server:
            expected[model] = send_all(server, work, options.clients)
    began = time.monotonic()
    with serve("--model", options.model, "--workers=2") as server:
        injector = FaultInjector(server, options, pick)
        replies = send_all(server, work, options.clients, injector.before)
        injector.finish()
    lost = {at: reply for at, reply in enumerate(replies) if "error" in reply}
    good = [(at, reply) for at, reply in enumerate(replies) if at not in lost]
    return {
        "replies": Counter(reply["model"] for _, reply in good),
        "events": injector.done,
        "seconds": round(time.monotonic() - began),
        "lost": lost,
        "changed": [at for at, reply in good if reply != expected[reply["model"]][at]],
    }


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--swap", metavar="MODEL", help="swap to this model half way")
    counts = {"requests": 2000, "clients": 32, "faults": 36, "resizes": 12, "seed": 0}
    for name, default in counts.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    options = parser.parse_args(arguments)
    if not 0 < options.clients < options.requests:
        parser.error("--requests must be above --clients, and that above 0")
    report = run(options)
    print(json.dumps(report, indent=2))
    return int(bool(report["lost"] or report["changed"]))


if __name__ == "__main__":
    sys.exit(main())
