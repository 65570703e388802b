"""Work out which rows a journal has answered, and which are still to run."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from minivllm.api.checks import Json
from minivllm.batch.journal import Journal, Result
from minivllm.batch.jsonl import read_rows
from minivllm.batch.rows import Row
from minivllm.errors import MinivllmError
from minivllm.settings import NamedSettings

# These can change a result. A job may still go on with others, say on another machine.
NOTED_SETTINGS = {
    *("precision", "dtype", "arithmetic", "kv_dtype", "device", "backend", "deterministic"),
    *("chat_template", "pooling", "max_model_len", "max_output_tokens"),
}


class Plan(NamedTuple):
    total: int
    kept: list[Result]  # from earlier runs
    pending: Iterable[tuple[Row, str]]  # each with its digest


class JobOptions:
    """All that decides a result, besides its row."""

    def __init__(self, settings: NamedSettings, defaults: Json) -> None:
        self.settings = settings
        self.defaults = defaults
        self.max_tokens: int | None = defaults.get("max_tokens")
        self.noted = settings.model_dump(mode="json", include=NOTED_SETTINGS, exclude_defaults=True)
        if self.max_tokens is not None:
            self.noted["max_tokens"] = self.max_tokens

    def digest(self, row: Row, max_tokens: int | None) -> str:
        """Hash a row and the options, as with this `--max-tokens`. Stored outputs fix the form."""
        flags: Json = {} if max_tokens is None else {"max_tokens": max_tokens}
        flags |= {name: value for name, value in self.defaults.items() if name != "max_tokens"}
        options: list[Any] = [self.settings.model, self.settings.revision, flags]
        options += sorted(f"{name}={path}" for name, path in self.settings.adapters.items())
        return hashlib.blake2b(json.dumps([row.text, options]).encode(), digest_size=8).hexdigest()

    def differences(self, results: list[Result]) -> list[str]:
        """Name each setting that had another value for some of the results."""
        found = {
            f"{name} was {earlier.get(name, 'unset')} and is {self.noted.get(name, 'unset')}"
            for result in results
            if (earlier := result.settings) is not None
            for name in earlier | self.noted
            if earlier.get(name) != self.noted.get(name)
        }
        return sorted(found)


def plan_jsonl(source: Path, journal: Journal, options: JobOptions, rerun_cut: bool) -> Plan:
    """Match results by line. They are the user's output, so one that fits no row stops the job."""
    done = {result.line: result for result in journal.results}
    limits = {line: _max_tokens(result, options) for line, result in done.items()}
    unmatched = set(done)
    total = 0
    for row in read_rows(source):
        total += 1
        if row.line in done and done[row.line].digest == options.digest(row, limits[row.line]):
            unmatched.remove(row.line)
    if unmatched:
        raise MinivllmError(
            f"the output has a result for line {min(unmatched)} of {source}, but that line, "
            "the model or the sampling flags have changed since; name another output file"
        )
    if done and not rerun_cut and options.max_tokens not in limits.values():
        raise MinivllmError(
            "the sampling flags have changed since the output was written; add --rerun-cut to "
            "go on with this --max-tokens, or name another output file"
        )

    def pending() -> Iterator[tuple[Row, str]]:
        for row in read_rows(source):
            if row.line not in done:
                yield row, options.digest(row, options.max_tokens)

    return Plan(total, list(done.values()), pending())


def plan_sheet(rows: dict[str, Row], journal: Journal) -> Plan:
    """Match results by digest, so that a spreadsheet may be sorted and edited between runs."""
    done = {result.digest: result for result in journal.results if result.digest in rows}
    pending = [(row, digest) for digest, row in rows.items() if digest not in done]
    return Plan(len(rows), list(done.values()), pending)


def _max_tokens(result: Result, options: JobOptions) -> int | None:
    """Return the flag that a result was made with. Release 1 did not note it."""
    return options.max_tokens if result.settings is None else result.settings.get("max_tokens")
