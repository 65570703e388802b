"""`minivllm chat`: talk to a running server from the terminal."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from typing import Any

from minivllm.api.checks import Json
from minivllm.cli.remote import Remote
from minivllm.cli.sampling import take_sampling
from minivllm.cli.terminal import show
from minivllm.errors import MinivllmError
from minivllm.frontend.http.listener import url
from minivllm.settings import Settings, load_settings
from minivllm.utils.logs import printable

HELP = "/clear forgets the conversation, Ctrl-C stops a reply, and /exit or Ctrl-D leaves."


def run(options: dict[str, Any]) -> int:
    base, system, fields = options.pop("url"), options.pop("system"), take_sampling(options)
    settings = load_settings(Settings, options)
    client = Remote(base or url(settings.host, settings.port), settings.api_key)
    client.call("GET", "/v1/models")
    opening = [{"role": "system", "content": system}] if system else []
    history, failed = list(opening), False
    for line in _lines():
        if line == "/clear":
            history = list(opening)
            continue
        asked = [*history, {"role": "user", "content": line}]
        try:
            reply = _answer(client, fields | {"messages": asked, "truncation": "auto"})
            history = [*asked, {"role": "assistant", "content": reply}]
        except MinivllmError as error:
            print(f"minivllm: {printable(str(error))}", file=sys.stderr)
            failed = True
    return int(failed and not sys.stdin.isatty())


def _lines() -> Iterator[str]:
    if interactive := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives `input` editing and history
        print(HELP, file=sys.stderr)
    with contextlib.suppress(EOFError):
        while (line := input("> " * interactive).lstrip("\ufeff").strip()) not in (
            "/exit",
            "/quit",
        ):
            if line:
                yield line


def _answer(client: Remote, body: Json) -> str:
    """Reasoning goes to stderr, so that a pipe gets the answer alone."""
    text, event, thought = "", Json(), False
    with contextlib.suppress(KeyboardInterrupt):
        for event in client.events("/chat", body):
            if reasoning := event.get("reasoning_content"):
                thought = True
                print(printable(reasoning, keep="\n\t"), end="", file=sys.stderr, flush=True)
            if thought and event["token"] and not text:
                print("\n", file=sys.stderr)
            text += event["token"]
            show(event["token"])
    print()
    if dropped := event.get("dropped_messages"):
        print(f"(the {dropped} oldest messages no longer fit the context)", file=sys.stderr)
    return text
