"""`minivllm chat`: talk to a model in this process, or to a running server, from the terminal."""

import asyncio
import contextlib
import importlib
import itertools
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from minivllm.api.bodies import ChatBody
from minivllm.api.checks import Json
from minivllm.api.params import SamplingParams
from minivllm.cli.parser import CLIENT_SETTINGS, take_sampling
from minivllm.cli.translation import flag_of
from minivllm.errors import MinivllmError, RequestError, SettingsError
from minivllm.settings import EngineSettings, Settings, configure_process, load_settings
from minivllm.utils.http_client import Client
from minivllm.utils.logs import configure_logs, flush_logs, printable
from minivllm.utils.terminal import print_note, print_text

HELP = "/clear forgets the conversation, Ctrl-C stops a reply, and /exit or Ctrl-D leaves."
EXIT_COMMANDS = ("/exit", "/quit", "/bye")

Ask = Callable[[Json], AsyncIterator[Json]]  # from a conversation to the events of `/chat`


def run(options: dict[str, Any]) -> int:
    opening = [{"role": "system", "content": text}] if (text := options.pop("system")) else []
    sampling = take_sampling(options)
    given = {name: value for name, value in options.items() if value is not None}
    is_local = "model" in given
    for name in given.keys() - {"config"}:
        if (name in ("url", *CLIENT_SETTINGS)) == is_local:
            why = "names a server, so leave out MODEL" if is_local else "needs a MODEL to run here"
            raise SettingsError(f"{flag_of(name)} {why}")
    ask = (_load if is_local else _connect)(given, sampling)
    history = opening
    failed = False
    for line in _lines():
        if line == "/clear":
            history = opening
            continue
        messages = [*history, {"role": "user", "content": line}]
        try:
            reply = asyncio.run(_answer(ask({"messages": messages, "truncation": "auto"})))
            history = [*messages, {"role": "assistant", "content": reply}]
        except MinivllmError as error:
            print_note(f"minivllm: {error}")
            failed = True
    return int(failed and not sys.stdin.isatty())


def _connect(options: dict[str, Any], sampling: Json) -> Ask:
    base = options.pop("url", None)
    settings = load_settings(Settings, options)
    client = Client(
        base or settings.url, settings.client_key, own_cert=None if base else settings.tls_cert
    )
    asyncio.run(client.call("GET", "/v1/models"))
    return lambda conversation: client.events("/chat", sampling | conversation)


def _load(options: dict[str, Any], sampling: Json) -> Ask:
    settings = configure_process(EngineSettings, options)
    from minivllm.local_ring import LocalRing  # after the checks, since torch is slow to import

    ring, ids = LocalRing(settings), map("chat-{}".format, itertools.count(1))
    if "log_level" not in settings.model_fields_set:  # or each batch's line would cut the reply
        configure_logs("warning", settings.log_format)
    flush_logs()

    async def ask(conversation: Json) -> AsyncIterator[Json]:
        chat = ChatBody.check(conversation).chat()
        request = SamplingParams(**sampling).to_request(next(ids), [chat], None, False)
        for _, delta, _ in ring.run([request]):
            if isinstance(delta, RequestError):
                raise delta
            dropped = delta.finish and delta.finish.dropped_messages
            yield {
                "token": delta.text,
                "reasoning_content": delta.reasoning,
                "dropped_messages": dropped,
            }
            await asyncio.sleep(0)  # Ctrl-C takes effect here, and so never inside a step

    return ask


def _lines() -> Iterator[str]:
    if interactive := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives `input` editing and history
        print_note(HELP)
    with contextlib.suppress(EOFError):
        while (line := input("> " * interactive).lstrip("\ufeff").strip()) not in EXIT_COMMANDS:
            if line:
                yield line


async def _answer(events: AsyncIterator[Json]) -> str:
    """Print and return one reply. Reasoning goes to stderr, so a pipe gets the answer alone."""
    text = ""
    event = Json()
    reasoned = False
    with contextlib.suppress(asyncio.CancelledError):  # Ctrl-C
        async for event in events:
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
