"""Print to a terminal: in colour, and without letting a model's or a server's text drive it."""

import os
import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from minivllm.utils.logs import printable

COLOURS = {"frontend": 36, "tokenizer": 32, "scheduler": 33, "worker": 35, "detokenizer": 34}
BOLD, FAINT, RED = 1, 2, 31
UNITS = ((1 << 30, "GB"), (1 << 20, "MB"), (1 << 10, "KB"))


def print_text(text: str) -> None:
    print(printable(text, keep="\n\t") if sys.stdout.isatty() else text, end="", flush=True)


def print_note(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)


def size_text(size: int) -> str:
    unit, name = next(each for each in UNITS if size >= each[0] or each is UNITS[-1])
    return f"{size / unit:.1f} {name}"


class Paint:
    """Colours text with plain escape codes, since a live tap must be cheap."""

    def __init__(self) -> None:
        wanted = sys.stdout.isatty() or os.environ.get("FORCE_COLOR")
        self._on = wanted and not os.environ.get("NO_COLOR")

    def __call__(self, text: str, code: int) -> str:
        return f"\x1b[{code}m{text}\x1b[0m" if self._on else text

    def process(self, text: str, name: str) -> str:
        return self(text, COLOURS.get(name.partition("-")[0], 39))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], names: int) -> None:
    """Print a table whose first `names` columns are words, and the rest numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for at, heading in enumerate(headings):
        table.add_column(Text(printable(heading)), justify="left" if at < names else "right")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    Console(width=1000).print(table)  # a narrow terminal should wrap figures, not lose them
