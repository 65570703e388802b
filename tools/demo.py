#!/usr/bin/env python3
"""Three clients stream side by side, above the batches that serve them, as the tap sees those."""

import argparse
import asyncio
import contextlib
import itertools
import sys
import time
from dataclasses import dataclass, field

from rich.console import Console, Group
from rich.live import Live
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from minivllm.errors import MinivllmError
from minivllm.settings import Settings, load_settings
from minivllm.tap.listener import Tap
from minivllm.utils.host import url
from minivllm.utils.http_client import Client
from minivllm.utils.logs import printable
from minivllm.wire.folder import RunFolder
from minivllm.wire.messages import SchedulerOutput, split_sequence_id

QUESTIONS = {
    "cyan": "Why is the sky blue?",
    "magenta": "Write a poem about the sea.",
    "yellow": "How do I bake bread?",
}
LINES = 12  # of each reply, the last
LEGEND = "█ prefill  ▄ decode; a column for each step"


@dataclass
class Stream:
    colour: str
    question: str
    id: str = ""
    text: str = ""
    note: str = "not sent yet"


@dataclass
class Screen:
    console: Console
    streams: list[Stream]
    steps: list[dict[str, str]] = field(default_factory=list)  # a mark for each request

    def __rich__(self) -> Group:
        columns = Table.grid(expand=True)
        for _ in self.streams:
            columns.add_column(ratio=1)
        columns.add_row(*map(self._reply, self.streams))
        return Group(columns, self._batches())

    def _reply(self, stream: Stream) -> Panel:
        text = Text(printable(stream.text, keep="\n"))
        lines = text.wrap(self.console, self.console.width // len(self.streams) - 4)[-LINES:]
        words = {"title": stream.question, "subtitle": stream.note}
        return Panel(Text("\n").join(lines), **words, border_style=stream.colour, height=LINES + 2)

    def _batches(self) -> Panel:
        shown = self.steps[-(self.console.width - 4) :]
        rows = [
            Text("".join(s.get(each.id, " ") for s in shown), each.colour) for each in self.streams
        ]
        sizes = Text("".join(str(len(s)) if len(s) < 10 else "+" for s in shown), "dim")
        title = f"{len(self.steps)} steps, and the size of each batch"
        return Panel(Group(*rows, sizes), title=title, subtitle=LEGEND)


async def ask(client: Client, stream: Stream, after: Stream | None, tokens: int) -> None:
    """Stream one reply, once the stream `after` is under way or over."""
    while after and len(after.text) < tokens and not after.note.endswith("."):
        await asyncio.sleep(0.01)
    messages = [{"role": "user", "content": stream.question}]
    began = time.monotonic()
    first = 0.0
    body = {"messages": messages, "max_tokens": tokens, "temperature": 0}
    async for event in client.events("/chat", body):
        first = first or time.monotonic() - began
        stream.id = event["id"]
        stream.text += event.get("reasoning_content", "") + event["token"]
        stream.note = f"{event['index'] + 1} tokens, first in {1000 * first:.0f} ms"
    stream.note += "."


async def watch(tap: Tap, screen: Screen, clients: asyncio.Future[list[None]]) -> None:
    last = False
    while not last:
        last = clients.done()
        for tapped in await asyncio.to_thread(tap.take, last):
            if tapped.type == "Step" and isinstance(step := tapped.message, SchedulerOutput):
                marks = dict.fromkeys(step.decodes, "▄") | {c.id: "█" for c in step.prefills}
                screen.steps.append({split_sequence_id(s)[0]: mark for s, mark in marks.items()})


async def show(settings: Settings, tokens: int) -> None:
    client = Client(url(settings.host, settings.port), settings.client_key)
    await client.call("GET", "/v1/models")
    screen = Screen(Console(), [Stream(*each) for each in QUESTIONS.items()])
    with contextlib.closing(Tap(RunFolder(settings.port))) as tap:
        for _ in range(3):  # until every process knows that we listen
            tap.take()
        with Live(screen, console=screen.console, refresh_per_second=10):
            pairs = itertools.pairwise([None, *screen.streams])
            clients = asyncio.gather(*(ask(client, b, a, tokens) for a, b in pairs))
            await asyncio.gather(clients, watch(tap, screen, clients))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", help="of a running server; default: as in the settings")
    parser.add_argument("--max-tokens", type=int, default=56)
    options = parser.parse_args()
    try:
        asyncio.run(show(load_settings(Settings, {"port": options.port}), options.max_tokens))
    except MinivllmError as error:
        sys.exit(f"demo: {printable(str(error))}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
