"""Seeded requests of every kind and dialect, and what must never change in their replies."""

import contextlib
import http.client
import json
import random
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from tools.harness import Served

Json = dict[str, Any]
Work = tuple[str, Json]  # a path and a body
WORDS = "the a river stone quickly green under seven music and because it was we never 天气 🎉"
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 90}, "ok": {"type": "boolean"}},
    "required": ["name", "ok"],
    "additionalProperties": False,
}
TOOL = {"name": "note", "parameters": SCHEMA, "strict": True}
# Fields that tell requests apart, or depend on the time, the cache or how a stream is cut up.
VOLATILE = ("id", "cache", "created", "_at", "duration", "sequence_number", "input_tokens")
REPEATED = ("model", "object", "role", "index", "type")
KEEP_ALIVE = ("ping", "response.in_progress")


def make_work(count: int, pick: random.Random, max_tokens: int) -> list[Work]:
    def words(least: int, most: int) -> str:
        return " ".join(pick.choices(WORDS.split(), k=pick.randint(least, most)))

    stems = ["", words(40, 40) + " ", words(70, 70) + " "]
    work = []
    for seed in range(count):
        text = pick.choice(stems) + words(1, 12)
        length = pick.randint(max_tokens // 4, max_tokens)
        body = {"seed": seed, "max_tokens": length, "stream": pick.random() < 0.8}
        body["priority"] = pick.choice(["high", "normal", "normal", "low"])
        path, fields = pick.choice(_kinds(text, pick))
        work.append((path, fields if "embed" in path else body | fields))
    return work


def _kinds(text: str, pick: random.Random) -> list[Work]:
    schema = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
    stop = {"stop": ["e a", "s t", " the"], "frequency_penalty": 1}  # the first two span tokens
    more: Any = pick.choice([{}, {"n": 3}, schema, schema | {"n": 2}, stop])
    more["stream_options"] = {"include_usage": True}
    chat = {"messages": [{"role": "user", "content": text}]}
    calls = {"tools": [{"type": "function", "function": TOOL}], "tool_choice": "required"}
    for_responses = {"tools": [{"type": "function", **TOOL}], "tool_choice": "required"}
    for_messages = {
        "tools": [{"name": "note", "input_schema": SCHEMA}],
        "tool_choice": {"type": "any"},
    }
    return [
        ("/v1/embeddings", {"input": text.split()[-20:]}),
        ("/v1/completions", more | {"prompt": text}),
        ("/v1/completions", more | {"prompt": text, "echo": True, "logprobs": 2}),
        ("/v1/chat/completions", more | chat | {"logprobs": True}),
        ("/v1/chat/completions", chat | calls),
        ("/v1/responses", {"input": text, "store": False} | pick.choice([{}, for_responses])),
        ("/v1/messages", chat | pick.choice([{"stop_sequences": stop["stop"]}, for_messages])),
        ("/api/chat", chat | pick.choice([{}, {"format": SCHEMA}])),
    ]


def ask(server: Served, path: str, body: Json, on_start: Callable[[], None] = lambda: None) -> Json:
    """Return what must not change in the reply, with its `model`, or else its `error`."""
    try:
        with contextlib.closing(server.open("POST", path, body)) as response:
            on_start()
            lines = response.read().decode().split("\n")
        texts = (line.removeprefix("data: ") for line in lines)
        events = [json.loads(text) for text in texts if text.startswith("{")]
        return _essence([each for each in events if each.get("type") not in KEEP_ALIVE])
    except (OSError, ValueError, http.client.HTTPException) as error:
        return {"error": repr(error)}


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


def _essence(events: list[Json]) -> Json:
    """Join each field's values by choice, since choices interleave as the batches fall."""
    found: Json = {}
    for event in events:
        for path, value in _leaves(event, ""):
            name = path.rpartition(".")[2]
            if name == "model":
                found[name] = value
            elif ".error" in path:
                return {"error": event}
            elif name not in REPEATED and not any(each in name for each in VOLATILE):
                found.setdefault(path, []).append(value)
    return found or {"error": "the reply is empty"}


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        path += f"[{value['index']}]" if "index" in value else ""
        for name, each in value.items():
            yield from _leaves(each, f"{path}.{name}")
    elif isinstance(value, list):
        for each in value:
            yield from _leaves(each, path)
    elif value:
        yield path, value
