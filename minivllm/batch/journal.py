"""The record of what is done: a JSONL job's output, or a file beside a spreadsheet's.

A line is whole or is not counted.
"""

import fcntl
import json
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from minivllm.api.checks import Json
from minivllm.errors import MinivllmError

VERSION = 1
START = b'{"version": '  # of every record
SYNC_INTERVAL = 1.0  # seconds


class Result(NamedTuple):
    line: int
    digest: str
    cut: bool
    settings: Json | None  # None in a record of release 1


class Journal:
    """The locked file. Opening only reads it; `resume` makes it ready for writing."""

    def __init__(self, path: Path, rerun_cut: bool = False) -> None:
        self.results: list[Result] = []  # those that it had at first, and keeps
        self._rerun_cut = rerun_cut
        self._path = path
        self._file = _open_locked(path)
        self._dropped: set[int] = set()  # the numbers of the lines whose rows run again
        self._whole_bytes = 0
        self._synced_at = time.monotonic()
        self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            self._read(number, line)

    def resume(self) -> None:
        """Drop a torn last line, and the records of rows that are to run again."""
        self._file.truncate(self._whole_bytes)
        if not self._dropped:
            return
        target = self._path.resolve()
        fresh = _open_locked(spare := target.with_name(f".{target.name}.partial"))
        fresh.truncate(0)
        self._file.seek(0)
        fresh.writelines(line for n, line in enumerate(self._file, 1) if n not in self._dropped)
        fresh.flush()
        os.fsync(fresh)
        shutil.copymode(target, spare)
        spare.replace(target)
        self._file.close()
        self._file = fresh

    def write(self, line: bytes) -> None:
        self._file.write(line)
        self._file.flush()
        if time.monotonic() - self._synced_at > SYNC_INTERVAL:
            os.fsync(self._file)
            self._synced_at = time.monotonic()

    def records(self) -> Iterator[Json]:
        self._file.seek(0)
        return (json.loads(line) for line in self._file if line.strip() and line.endswith(b"\n"))

    def close(self) -> None:
        os.fsync(self._file)
        self._file.close()

    def _read(self, number: int, line: bytes) -> None:
        if not line.endswith(b"\n") and START.startswith(line.rstrip(b"\0")[: len(START)]):
            return  # torn by a kill, or by a power cut, which can leave zeros
        self._whole_bytes += len(line)
        if not line.strip():
            return
        try:
            record = json.loads(line)
            if record["version"] != VERSION:
                raise MinivllmError(
                    f"{self._path} has version {record['version']!r}; "
                    f"this minivllm reads version {VERSION}"
                )
            cut = bool(record.get("cut"))
            if record["error"] or (cut and self._rerun_cut):
                self._dropped.add(number)
            else:
                settings = dict(record["settings"]) if "settings" in record else None
                self.results.append(Result(int(record["line"]), record["digest"], cut, settings))
        except (ValueError, KeyError, TypeError, RecursionError):
            raise MinivllmError(
                f"line {number} of {self._path} is not a result of minivllm batch; "
                "name another output file"
            ) from None


def encode_record(record: Json) -> bytes:
    return json.dumps({"version": VERSION} | record).encode() + b"\n"


def _open_locked(path: Path) -> BinaryIO:
    if path.exists() and not path.is_file():
        raise MinivllmError(f"{path} must be a plain file, since a job resumes from it")
    file = path.open("a+b")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise MinivllmError(f"another job is writing {path}") from None
    return file
