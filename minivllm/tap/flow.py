"""A line for each message: abridged for people, or whole as JSON."""

import json
import re
import sys
from datetime import datetime
from typing import Any

from minivllm.tap.listener import Tapped, View
from minivllm.tap.misses import describe_miss
from minivllm.tap.selection import Selection
from minivllm.utils.logs import printable
from minivllm.utils.terminal import BOLD, FAINT, RED, Paint
from minivllm.wire.codec import TAG
from minivllm.wire.messages import CacheMiss

SHOWN_ITEMS = 4  # of a list, or of a map by sequence
SHOWN_CHARACTERS = 80
ROUTINE = ("Heartbeat", "Stats")
FAILURES = ("Refused", "Abort", "Kill", "Fatal")
SEQUENCE_ID = re.compile(r"req-\w+/\d+")
NOT_SHOWN = (TAG, "sampled_at", "worker")
# By wire name. A field is left out if it has this value, or if it is not here and is empty or 0.
DEFAULTS: dict[str, Any] = dict.fromkeys(("temperature", "seed", "start", "worker_id", "exit_code"))
DEFAULTS |= dict.fromkeys(("n", "top_p", "repetition_penalty", "priority", "instance", "draws"), 1)
DEFAULTS |= {"thinking": "no", "tool_choice": "auto", "parallel_calls": True}


class JsonLines(View):
    def see(self, tapped: Tapped) -> None:
        line = {"time": tapped.time, "from": tapped.sender, "to": tapped.receiver}
        line |= {"type": tapped.type, "body": tapped.body}
        sys.stdout.write(json.dumps(line, default=bytes.hex) + "\n")


class Flow(View):
    def __init__(self, selection: Selection, everything: bool) -> None:
        self._hidden = () if everything or selection.types else ROUTINE
        self._follows = selection.follows
        self._paint = Paint()
        self._routes: dict[tuple[str, str, str], str] = {}

    def see(self, tapped: Tapped) -> None:
        if tapped.type in self._hidden:
            return
        if (key := (tapped.sender, tapped.receiver, tapped.type)) not in self._routes:
            self._routes[key] = self._route(*map(printable, key))
        clock = datetime.fromtimestamp(tapped.time).time().isoformat("milliseconds")
        fields = printable(self._describe(tapped))
        sys.stdout.write(f"{self._paint(clock, FAINT)} {self._routes[key]} {fields}\n")

    def _describe(self, tapped: Tapped) -> str:
        if tapped.type == "CacheMiss" and isinstance(miss := tapped.message, CacheMiss):
            return f"{miss.id}: {describe_miss(miss)}"
        return self._fields(tapped.body)

    def _route(self, sender: str, receiver: str, kind: str) -> str:
        paint = self._paint
        ends = paint.process(f"{sender:>11}", sender), paint.process(f"{receiver:<11}", receiver)
        return f"{' -> '.join(ends)} {paint(f'{kind:<10}', RED if kind in FAILURES else BOLD)}"

    def _fields(self, fields: dict[str, Any]) -> str:
        return " ".join(
            f"{name}={self._abridge(value)}"
            for name, value in fields.items()
            if (value != DEFAULTS[name] if name in DEFAULTS else value) and name not in NOT_SHOWN
        )

    def _abridge(self, value: Any) -> str:
        if isinstance(value, str):
            if len(value) > SHOWN_CHARACTERS:
                return f"{value[:SHOWN_CHARACTERS]!r}... ({len(value)} characters)"
            return value if SEQUENCE_ID.fullmatch(value) else repr(value)
        if isinstance(value, list):
            return self._delta(value) if _is_delta(value) else f"[{self._items(value)}]"
        if isinstance(value, dict):
            if _id_of(next(iter(value), None)):
                return f"{{{self._items(list(value.items()))}}}"
            return f"{value.get(TAG, '')}({self._fields(value)})"
        if isinstance(value, tuple):
            return f"{value[0]}: {self._abridge(value[1])}"
        if isinstance(value, bytes) and len(value) > SHOWN_CHARACTERS:
            return f"({len(value)} bytes)"
        return repr(round(value, 4) if isinstance(value, float) else value)

    def _items(self, items: list[Any]) -> str:
        """Abridge a list, leaving out the items of requests that are not followed."""
        shown = []
        for item in items:
            if not (id := _id_of(item)) or self._follows(id):
                shown.append(self._abridge(item))
            if len(shown) == SHOWN_ITEMS:
                break
        return ", ".join(shown + [f"... {len(items)} in all"] * (len(shown) < len(items)))

    def _delta(self, delta: list[Any]) -> str:
        id, _, text, finish, *rest = delta
        reasoning = f" reasoning={rest[3]!r}" if rest[3] else ""
        return f"{id} {self._abridge(text)}{reasoning}" + (f" {finish['reason']}" if finish else "")


def _id_of(item: Any) -> str | None:
    """Return the id of the request or sequence that an item of a message is about."""
    if isinstance(item, dict):
        item = item.get("job", item).get("id")
    elif isinstance(item, list | tuple) and item:
        item = item[0]
    return item if isinstance(item, str) and item.startswith("req-") else None


def _is_delta(value: list[Any]) -> bool:
    return len(value) >= 8 and bool(_id_of(value)) and not isinstance(value[1], str | dict)
