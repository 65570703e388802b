"""Print a table of figures."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from minivllm.utils.logs import printable


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], names: int) -> None:
    """Print a table whose first `names` columns are words, and the rest numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for at, heading in enumerate(headings):
        table.add_column(heading, justify="left" if at < names else "right")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    Console(width=1000).print(table)  # a narrow terminal should wrap figures, not lose them
