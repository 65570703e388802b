"""Write a table so that Excel opens it rightly, and runs none of it."""

import csv
import json
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from minivllm.batch.table import NO_DELIMITER, Table

MAX_CELL = 32_767  # characters that Excel holds in one
# The last four are the full-width forms, which East Asian versions run too.
FORMULA = re.compile(r"[\s\0]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
HARMLESS = re.compile(  # a dash, or a signed number as any locale writes it
    r"\s*(-+|[+-][$€£]?[.,]?\d[\d., \xa0\u202f]*([eE][+-]?\d+)?[%€]?)\s*"
)


def output_delimiter(table: Table, path: Path) -> str:
    """Follow the input, whose delimiter is that of the user's Excel, where the suffix allows."""
    suffix = path.suffix.lower()
    if suffix == ".tsv":
        return "\t"
    if table.delimiter == NO_DELIMITER or (table.delimiter == "\t" and suffix == ".csv"):
        return ","
    return table.delimiter


def as_cell(value: Any, delimiter: str) -> str:
    """Write a JSON value. An Excel with semicolons has decimal commas, and takes 1.5 for a date."""
    if value is None or isinstance(value, str):
        return value or ""
    text = json.dumps(value, ensure_ascii=False)
    return text.replace(".", ",") if isinstance(value, float) and delimiter == ";" else text


def defused(cell: str) -> str:
    return f"'{cell}" if FORMULA.match(cell) and not HARMLESS.fullmatch(cell) else cell


def write_table(path: Path, rows: Iterable[list[str]], delimiter: str, sep_line: bool) -> None:
    """Replace the file in one step, so that a kill leaves the old table or the new one."""
    target = path.resolve()
    spare = target.with_name(f".{target.name}.partial")
    # Excel takes a file with no mark for its own code page, and forgets UTF-8's after `sep=`.
    encoding = "utf-16" if sep_line else "utf-8-sig"
    with spare.open("w", encoding=encoding, errors="replace", newline="") as file:
        if sep_line:
            file.write(f"sep={delimiter}\r\n")
        csv.writer(file, delimiter=delimiter).writerows(map(defused, row) for row in rows)
        file.flush()
        os.fsync(file)
    if target.exists():
        shutil.copymode(target, spare)
    spare.replace(target)
