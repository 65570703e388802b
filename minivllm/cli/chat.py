"""`minivllm chat`: talk to a running server from the terminal."""

import asyncio
import contextlib
import importlib
import sys
from collections.abc import Iterator
from typing import Any

from minivllm.api.checks import Json
from minivllm.cli.parser import take_sampling
from minivllm.errors import MinivllmError
from minivllm.settings import Settings, load_settings
from minivllm.utils.http_client import Client
from minivllm.utils.logs import printable
from minivllm.utils.terminal import print_note, print_text

HELP = "/clear forgets the conversation, Ctrl-C stops a reply, and /exit or Ctrl-D leaves."
EXIT_COMMANDS = ("/exit", "/quit")


def run(options: dict[str, Any]) -> int:
    base = options.pop("url")
    opening = [{"role": "system", "content": text}] if (text := options.pop("system")) else []
    sampling = take_sampling(options)
    settings = load_settings(Settings, options)
    client = Client(
        base or settings.url, settings.client_key, own_cert=None if base else settings.tls_cert
    )
    asyncio.run(client.call("GET", "/v1/models"))
    history = opening
    failed = False
    for line in _lines():
        if line == "/clear":
            history = opening
            continue
        messages = [*history, {"role": "user", "content": line}]
        try:
            reply = asyncio.run(_answer(client, sampling | {"messages": messages}))
            history = [*messages, {"role": "assistant", "content": reply}]
        except MinivllmError as error:
            print_note(f"minivllm: {error}")
            failed = True
    return int(failed and not sys.stdin.isatty())


def _lines() -> Iterator[str]:
    if interactive := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives `input` editing and history
        print_note(HELP)
    with contextlib.suppress(EOFError):
        while (line := input("> " * interactive).lstrip("\ufeff").strip()) not in EXIT_COMMANDS:
            if line:
                yield line


async def _answer(client: Client, body: Json) -> str:
    """Print and return one reply. Reasoning goes to stderr, so a pipe gets the answer alone."""
    text = ""
    event = Json()
    reasoned = False
    with contextlib.suppress(asyncio.CancelledError):  # Ctrl-C
        async for event in client.events("/chat", body | {"truncation": "auto"}):
            if reasoning := event.get("reasoning_content"):
                reasoned = True
                print(printable(reasoning, keep="\n\t"), end="", file=sys.stderr, flush=True)
            if reasoned and event["token"] and not text:
                print("\n", file=sys.stderr)
            text += event["token"]
            print_text(event["token"])
    print()
    if dropped := event.get("dropped_messages"):
        print_note(f"(the {dropped} oldest messages no longer fit the context)")
    return text
