"""JSON in bounded time and memory, and in a way that lets other threads run.

A call into C keeps the GIL to its end. So a text is measured in slices before it is parsed, and a
long one is parsed with hooks in Python, at each of which the interpreter can switch threads.
"""

import contextlib
import itertools
import json
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from minivllm.errors import RequestError

MAX_DEPTH = 64
MAX_VALUES = 1 << 18  # of one request, besides its token ids
MAX_IDS = (1 << 21) + (1 << 18)  # the longest prompts, and `allowed_token_ids`
MAX_DIGITS = 500  # of an integer in a long text; reading and printing one take quadratic time
SLICE = 1 << 16  # bytes or items that one call into C may take

_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_STEPS = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))


@dataclass
class Tally:
    """What a request's JSON holds, with the JSON inside its strings, such as a call's arguments."""

    large: bool = False  # it is checked on a thread, beside the frontend's loop
    containers: int = 0
    quotes: int = 0
    commas: int = 0
    ids: int = 0

    @property
    def values(self) -> int:
        return self.commas + self.containers

    def check(self, ids: int) -> None:
        """Refuse the request, if even with this many token ids it has too many other values."""
        others = max(self.values - min(ids, MAX_IDS), self.containers, self.quotes // 4)
        if others > MAX_VALUES:
            limits = f"{MAX_VALUES} JSON values or {MAX_IDS} token ids"
            raise RequestError(f"the request has over {limits}", "body_too_large", status=413)


_TALLY: ContextVar[Tally | None] = ContextVar("tally", default=None)


@contextlib.contextmanager
def counted(tally: Tally) -> Iterator[None]:
    """Count all that the block parses as one request, however deep in its checks that happens."""
    token = _TALLY.set(tally)
    try:
        yield
        tally.check(tally.ids)  # a check may have taken our refusal for bad JSON, and gone on
    finally:
        _TALLY.reset(token)


def current_tally() -> Tally:
    return _TALLY.get() or Tally()


def parse_body(data: bytes | bytearray) -> Any:
    """Parse a whole request. Only a field's own list, or its lists, may be long ones of ids."""
    body = _parse(data, "the body", tally := current_tally(), MAX_IDS)
    if tally.values > SLICE and isinstance(body, dict):
        tally.ids = sum(map(_ids_in, body.values()))
    tally.check(tally.ids)
    return body


def parse_json(data: bytes | bytearray | str, what: str = "the body") -> Any:
    if tally := _TALLY.get():
        return _parse(data, what, tally, tally.ids)
    return _parse(data, what, Tally(), MAX_IDS)


def dump_json(value: Any) -> str:
    encoder = json.JSONEncoder(ensure_ascii=False, allow_nan=False)
    if (tally := current_tally()).large and tally.values > SLICE // 8:
        return "".join(encoder.iterencode(value))  # which, unlike `encode`, runs in Python
    return encoder.encode(value)


def slices(items: Any) -> Iterator[Any]:
    return (items[at : at + SLICE] for at in range(0, len(items), SLICE))


def _parse(data: bytes | bytearray | str, what: str, tally: Tally, ids: int) -> Any:
    try:
        if not isinstance(data, str):
            data = data.decode(json.detect_encoding(data), "surrogatepass")
        _measure(data, what, tally, ids)
        if len(data) <= SLICE and not tally.large:
            return json.loads(data)
        return json.loads(data, parse_int=_integer, parse_float=_real, object_hook=_unchanged)
    except ValueError as error:
        cause = str(error)  # the error itself holds the whole text
    raise RequestError(f"{what} is not valid JSON: {cause}", "invalid_json")


def _measure(text: str, what: str, tally: Tally, ids: int) -> None:
    """Add the text to the tally, and stop as soon as it passes a limit."""
    depth = 0
    for marks, quotes in _outside_strings(text):
        brackets = marks.translate(None, _NOT_BRACKETS)
        depths = list(itertools.accumulate(map(_STEPS.__getitem__, brackets), initial=depth))
        if max(depths) > MAX_DEPTH:
            message = f"{what}'s JSON is nested too deeply; the limit is {MAX_DEPTH} levels"
            raise RequestError(message, "invalid_json")
        depth = depths[-1]
        tally.containers += brackets.count(b"[") + brackets.count(b"{")
        tally.commas += marks.count(b",")
        tally.quotes += quotes
        tally.check(ids)


def _outside_strings(text: str) -> Iterator[tuple[bytes, int]]:
    """For each slice, yield what is not in a string, and the number of quotes."""
    inside = 0
    escape = b""  # a backslash that ended the last slice
    for piece in slices(text):
        data = escape + piece.encode("ascii", "replace")
        if b"\\" in data:
            data = data.replace(b"\\\\", b"_").replace(b'\\"', b"_")
        escape = b"\\" * data.endswith(b"\\")
        parts = data.split(b'"')
        yield b"".join(parts[inside::2]), len(parts) - 1
        inside = (inside + len(parts) - 1) % 2


def _ids_in(field: Any) -> int:
    if not (isinstance(field, list) and field):
        return 0
    rows = field if isinstance(field[0], list) and len(field) <= SLICE else [field]
    return sum(len(row) for row in rows if isinstance(row, list) and row and type(row[0]) is int)


def _integer(digits: str) -> int:
    if len(digits) > MAX_DIGITS:
        raise ValueError(f"a number has over {MAX_DIGITS} digits")
    return int(digits)


def _real(digits: str) -> float:
    return float(digits)


def _unchanged(value: dict[str, Any]) -> dict[str, Any]:
    return value
