"""Read a CSV or TSV file. The columns that the prompt names show where its header is."""

import csv
import io
import itertools
import re
import sys
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from minivllm.batch.inputs import open_input
from minivllm.errors import MinivllmError
from minivllm.utils.text import decode_with_encoding

DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"  # for a single column, whose commas a person would not quote
SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t ]*(?:\r\n?|\n)', re.IGNORECASE)  # Excel's
HEADER_WITHIN = 50  # rows


@dataclass(frozen=True)
class Table:
    rows: list[list[str]]  # all of them, with titles and empty ones
    header_at: int
    delimiter: str
    has_sep_line: bool
    encoding: str

    @property
    def header(self) -> list[str]:
        return self.rows[self.header_at]

    def column(self, name: str) -> int:
        """Return a column's index. Exact spelling decides between names that are alike."""
        alike = [at for at, cell in enumerate(self.header) if column_key(cell) == column_key(name)]
        found = [at for at in alike if self.header[at].strip() == name] or alike
        if len(found) > 1:
            numbers = " and ".join(str(at + 1) for at in found)
            raise MinivllmError(f"columns {numbers} are each called {name!r}; rename all but one")
        return found[0]


def column_key(name: str) -> str:
    """Return a column's name without regard to letter case, quotes, spaces and underscores."""
    return re.sub(r'[\s_"\ufeff\u200b]', "", unicodedata.normalize("NFKC", name).casefold())


def read_table(path: Path, names: list[str], encoding: str | None = None) -> Table:
    """Read the table whose header has all of `names`."""
    text, encoding = _read_text(path, encoding)
    delimiters = DELIMITERS
    if sep_line := SEP_LINE.match(text):
        text, delimiters = text[sep_line.end() :], sep_line[1]
    csv.field_size_limit(sys.maxsize)
    delimiter, header_at, header = _find_header(path, text, delimiters, names)
    if len(header) == 1 and not sep_line:
        delimiter = NO_DELIMITER
    spaced = any(cell.startswith(" ") for cell in header[1:])
    rows = list(_parse(path, text, delimiter, spaced))
    return Table(rows, header_at, delimiter, bool(sep_line), encoding)


def _read_text(path: Path, encoding: str | None) -> tuple[str, str]:
    with open_input(path) as file:
        data = file.read()
    try:
        if encoding:
            return data.decode(encoding).removeprefix("\ufeff"), encoding
        return decode_with_encoding(data)
    except (UnicodeError, LookupError) as error:
        raise MinivllmError(f"cannot read {path}: {error}; name the right --encoding") from None


def _find_header(
    path: Path, text: str, delimiters: str, names: list[str]
) -> tuple[str, int, list[str]]:
    """Return the delimiter, and the index and the cells of the first row with all the names."""
    wanted = set(map(column_key, names))

    def likeness(candidate: tuple[str, int, list[str]]) -> tuple[int, bool, int, int]:
        _, at, cells = candidate
        keys = set(map(column_key, cells)) - {""}
        return len(wanted & keys), len(keys) > 1, -at, len(cells)  # a lone cell may be a title

    candidates = [
        (delimiter, at, cells)
        for delimiter in delimiters
        for at, cells in enumerate(_first_rows(text, delimiter))
        if "".join(cells).strip()
    ]
    if not candidates:
        raise MinivllmError(f"{path} is empty")
    best = max(candidates, key=likeness)
    if missing := [name for name in names if column_key(name) not in map(column_key, best[2])]:
        shown = ", ".join(repr(cell.strip()[:40]) for cell in best[2][:30])
        raise MinivllmError(
            f"the prompt names {{{missing[0]}}}, but {path} has no such column; "
            f"row {best[1] + 1} has {shown}"
        )
    return best


def _first_rows(text: str, delimiter: str) -> Iterator[list[str]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
    return itertools.islice(reader, HEADER_WITHIN)


def _parse(path: Path, text: str, delimiter: str, spaced: bool) -> Iterator[list[str]]:
    """Parse strictly, since a stray quote would otherwise swallow the rows that follow it."""
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    rows = 0
    try:
        for cells in reader:
            rows += 1
            yield cells
    except csv.Error:
        raise MinivllmError(
            f"{path}, row {rows + 1}: a cell begins with a quote but does not end with one; "
            'put the whole cell in quotes, and write each quote inside it as ""'
        ) from None
