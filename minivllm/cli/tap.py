"""`minivllm tap`"""

import contextlib
import json
import sys
from datetime import datetime
from typing import Any

from minivllm.logs import printable
from minivllm.settings import Settings, load_settings
from minivllm.wire.codec import TAG
from minivllm.wire.folder import RunFolder
from minivllm.wire.tap import Tap, Tapped

SHOWN_ITEMS, SHOWN_CHARACTERS = 8, 80  # of a list and of a string, without --json


def run(options: dict[str, Any]) -> int:
    render = _as_json if options.pop("json") else _as_text
    folder = RunFolder(load_settings(Settings, options).port)
    state = "tapping the" if folder.tapped() else "waiting for a"
    print(f"{state} server on port {folder.port}", file=sys.stderr)
    with contextlib.closing(Tap(folder)) as tap:
        while True:
            if message := tap.next():
                if message.dropped:
                    print(f"dropped {message.dropped} from {message.sender}", file=sys.stderr)
                print(render(message), flush=True)


def _as_json(message: Tapped) -> str:
    route = {"time": message.time, "from": message.sender, "to": message.receiver}
    return json.dumps(route | {"type": message.type, "body": message.body}, default=bytes.hex)


def _as_text(message: Tapped) -> str:
    clock = datetime.fromtimestamp(message.time).strftime("%H:%M:%S.%f")[:-3]
    route = f"{message.sender:>11} -> {message.receiver:<11}"
    return printable(f"{clock} {route} {message.type} {_fields(message.body)}")


def _fields(fields: dict[str, Any]) -> str:
    shown = {name: value for name, value in fields.items() if value not in (None, [], {})}
    return " ".join(f"{name}={_brief(value)}" for name, value in shown.items() if name != TAG)


def _brief(value: Any) -> str:
    if isinstance(value, dict):
        return f"{value.get(TAG, '')}({_fields(value)})"
    if isinstance(value, list):
        more = [f"... {len(value)} in all"] if len(value) > SHOWN_ITEMS else []
        return f"[{', '.join([*map(_brief, value[:SHOWN_ITEMS]), *more])}]"
    if isinstance(value, bytes) and len(value) > SHOWN_CHARACTERS:
        return f"({len(value)} bytes)"
    if isinstance(value, str) and len(value) > SHOWN_CHARACTERS:
        return f"{value[:SHOWN_CHARACTERS]!r}... ({len(value)} characters)"
    return repr(round(value, 4) if isinstance(value, float) else value)
