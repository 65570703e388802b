"""Read rows of JSON: one to a line, or else an array or indented values."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from minivllm.api.checks import MAX_BODY_BYTES
from minivllm.batch.inputs import open_input
from minivllm.batch.rows import Row
from minivllm.errors import MinivllmError

DOCUMENT_START = re.compile(r'[\[{\s]+$|\[\s*[{"]')  # a first line that cannot be a row
BLANK = re.compile(r"\s*")


def read_rows(path: Path) -> Iterator[Row]:
    first = next(_lines(path), None)
    if first and path.suffix.lower() in (".csv", ".tsv") and not first.text.startswith("{"):
        raise MinivllmError(
            f'{path} is a spreadsheet, so it needs a --prompt like "Rate: {{text}}"'
        )
    return _document(path) if first and DOCUMENT_START.match(first.text) else _lines(path)


def _as_text(file: io.BufferedReader) -> TextIO:
    """Leave stray bytes for `Row` to decode, so that one cannot change how other rows are read."""
    return io.TextIOWrapper(file, json.detect_encoding(file.peek()), "surrogateescape")


def _lines(path: Path) -> Iterator[Row]:
    with open_input(path) as file, _as_text(file) as lines:
        for line, text in enumerate(_bounded_lines(lines), 1):
            if text := text.lstrip("\ufeff").strip():
                yield Row(line, text)


def _bounded_lines(file: TextIO) -> Iterator[str]:
    """Yield the lines, cutting an oversized one to just over the limit."""
    while text := file.readline(MAX_BODY_BYTES + 3):
        yield text
        while text and not text.endswith("\n"):
            text = file.readline(MAX_BODY_BYTES)


def _document(path: Path) -> Iterator[Row]:
    with open_input(path) as file, _as_text(file) as text:
        try:
            values = list(_values(text.read()))
        except (json.JSONDecodeError, RecursionError) as error:
            cause = f"{path} begins as an array or as indented JSON, but is not valid: {error}"
            raise MinivllmError(cause) from None
    if len(values) == 1 and isinstance(items := values[0][1], list):
        for number, item in enumerate(items, 1):
            yield Row(number, json.dumps(item, ensure_ascii=False), "item")
    else:
        yield from (row for row, _ in values)


def _values(text: str) -> Iterator[tuple[Row, Any]]:
    """Yield each JSON value in the text, with a row for the line on which it begins."""
    decoder = json.JSONDecoder()
    line = 1
    counted = end = 0
    while (blank := BLANK.match(text, end)) and (start := blank.end()) < len(text):
        line += text.count("\n", counted, start)
        counted = start
        value, end = decoder.raw_decode(text, start)
        yield Row(line, text[start:end]), value
