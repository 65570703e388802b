"""Measure how much sooner a long conversation resumes from the disk cache than from nothing.

usage: python -m tools.resume [flags for the server]

A server answers a first turn, and all its processes get SIGKILL. A new one answers the second turn:
with the cache's files in the page cache, then with them dropped from it, then without them.
"""

import contextlib
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from tools.harness import Served, serve

TOKENS = 4000
ROUNDS = 3
SETTLE = 1  # seconds between a reply and the kill
NOTE = "Note {n}: crate {n} left the harbour on day {day}, and it weighed {weight} kilograms. "


def first_turn(server: Served) -> list[dict[str, str]]:
    text = ""
    for n in range(TOKENS):
        text += NOTE.format(n=n, day=n * 7 % 30, weight=n * 37 % 900)
        messages = [{"role": "user", "content": text + "Which crate left first?"}]
        with server.open("POST", "/tokenize", {"messages": messages}) as response:
            if json.load(response)["count"] >= TOKENS:
                break
    return messages


def chat(server: Served, messages: list[dict[str, str]]) -> tuple[float, list[Any], Any]:
    """Return the seconds to the first token, each token with its logprob, and the usage."""
    body = {"messages": messages, "max_tokens": 32, "temperature": 0, "logprobs": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    began = time.perf_counter()
    first, tokens, usage = 0.0, [], None
    with server.open("POST", "/v1/chat/completions", body) as response:
        for event in (json.loads(line[6:]) for line in response if line.startswith(b"data: {")):
            usage = event.get("usage")
            for choice in event["choices"]:
                tokens += (choice.get("logprobs") or {}).get("content") or []
            if tokens and not first:
                first = time.perf_counter() - began
    return first, [(each["token"], each["logprob"]) for each in tokens], usage


def kill(server: Served) -> None:
    launcher = psutil.Process(server.pid)
    for process in (launcher, *launcher.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def drop_from_page_cache(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main(state_dir: Path) -> int:
    flags = [f"--state-dir={state_dir}", "--disk-cache-mb=4096", *sys.argv[1:]]
    cache = state_dir / "prefix-cache"
    with serve(*flags) as server:
        messages = first_turn(server)
        reply = "".join(token for token, _ in chat(server, messages)[1])
        time.sleep(SETTLE)
        kill(server)
    messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": "And last?"}]
    left = shutil.copytree(cache, state_dir / "left-by-the-kill")
    print(f"the kill left {sum(each.stat().st_size for each in left.iterdir()) / 1e6:.0f} MB")

    seconds: dict[str, list[float]] = {"page cache": [], "disk": [], "cold": []}
    replies = []
    for source in list(seconds) * ROUNDS:
        shutil.rmtree(cache)
        if source != "cold":
            shutil.copytree(left, cache)
        if source == "disk":
            drop_from_page_cache(cache)
        with serve(*flags) as server:
            first, tokens, usage = chat(server, messages)
        seconds[source].append(first)
        replies.append(tokens)
        counts = f"{usage['prompt_tokens_details']['cached_tokens']} of {usage['prompt_tokens']}"
        print(f"{source}: first token after {1000 * first:.0f} ms, {counts} cached", flush=True)

    medians = {source: statistics.median(each) for source, each in seconds.items()}
    for source, median in medians.items():
        print(f"{source}: median {1000 * median:.0f} ms, {medians['cold'] / median:.1f}x")
    same = all(each == replies[0] for each in replies)
    print(f"tokens and logprobs are {'the same' if same else 'DIFFERENT'}")
    return int(not same)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder)))
