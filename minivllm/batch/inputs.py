"""Open a batch's input, which must be a plain file of text."""

import contextlib
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path

from minivllm.errors import MinivllmError

SAVE_AS_CSV = 'save it as "CSV UTF-8" first'
NOT_TEXT = {  # by the first bytes
    b"PK\x03\x04": f"a workbook, such as an .xlsx, or another ZIP file; {SAVE_AS_CSV}",
    b"\xd0\xcf\x11\xe0": f"an .xls workbook, or one with a password; {SAVE_AS_CSV}",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"PAR1\x15": "a Parquet file; export it as CSV or JSONL first",
}


@contextlib.contextmanager
def open_input(path: Path) -> Iterator[BufferedReader]:
    """Open the file. An error in reading or decoding it is given the file's name."""
    if path.exists() and not path.is_file():
        raise MinivllmError(f"{path} must be a plain file, since it is read more than once")
    try:
        with path.open("rb") as file:
            for start, kind in NOT_TEXT.items():
                if file.peek().startswith(start):
                    raise MinivllmError(f"{path} is {kind}")
            yield file
    except (OSError, UnicodeError) as error:
        raise MinivllmError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
