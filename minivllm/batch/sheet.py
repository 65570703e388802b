"""A spreadsheet's job: a chat request for each row, and the columns that the results fill."""

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from minivllm.api.checks import Json
from minivllm.batch import excel, template
from minivllm.batch.plan import JobOptions
from minivllm.batch.rows import Row
from minivllm.batch.table import column_key, read_table
from minivllm.errors import MinivllmError

REPLY, ERROR = "reply", "error"  # the added columns
CUT = "the reply was cut short"
NOT_RUN = "not run yet"
SKIPPED = "skipped: the prompt's cells are empty"


class Outcome(NamedTuple):
    values: Json  # by column
    error: str = ""


class Sheet:
    def __init__(
        self, path: Path, messages: dict[str, str], options: JobOptions, encoding: str | None = None
    ) -> None:
        """`messages` has a template for each role."""
        names = [name for text in messages.values() for name in template.names_in(text)]
        if not names:
            raise MinivllmError("--prompt names no column; write one in single braces, as {text}")
        self.table = read_table(path, names, encoding)
        self.rows: dict[str, Row] = {}  # the requests, by digest
        self.ragged: dict[int, str] = {}  # an error, by row number
        self.skipped: list[int] = []
        self._messages = messages
        self._options = options
        self._columns = {name: self.table.column(name) for name in names}
        self._schema = options.defaults.get("response_format", {}).get("json_schema")
        self._repeats: Counter[str] = Counter()
        for number, cells in enumerate(self.table.rows, 1):
            if number > self.table.header_at + 1 and "".join(cells).strip():
                self._add(number, cells)

    def with_results(self, records: Iterable[Json], delimiter: str) -> list[list[str]]:
        """Return every row of the input, with the added columns."""
        outcomes = self._outcomes(records)
        names = self._value_names(outcomes)
        width = max(map(len, self.table.rows))
        rows = []
        for number, cells in enumerate(self.table.rows, 1):
            values, error = outcomes.get(number, Outcome({}))
            added = [*(excel.as_cell(values.get(name), delimiter) for name in names), error]
            if number == self.table.header_at + 1:
                added = _unique([*names, ERROR], cells)
            rows.append(cells + [""] * (width - len(cells)) + added)
        return rows

    def _add(self, number: int, cells: list[str]) -> None:
        width = len(self.table.header)
        used = {name: cells[at] if at < len(cells) else "" for name, at in self._columns.items()}
        if "".join(cells[width:]).strip():  # its text may have been split, so its cells are suspect
            self.ragged[number] = (
                f"the row has {len(cells)} cells and the header has {width}; "
                f"name every column, and put a cell with {self.table.delimiter!r} in quotes"
            )
        elif not "".join(used.values()).strip():
            self.skipped.append(number)
        else:
            row = Row(number, self._request(used), "row")
            # A limit only decides which replies are cut, so another one keeps the results.
            self.rows[self._options.digest(row, max_tokens=None)] = row

    def _request(self, cells: dict[str, str]) -> str:
        """Return a row's JSON. Rows with one prompt are numbered, so each has its own result."""
        messages = [
            {"role": role, "content": template.fill(text, cells)}
            for role, text in self._messages.items()
        ]
        self._repeats[key := json.dumps(messages)] += 1
        return json.dumps({"messages": messages, "id": self._repeats[key]})

    def _outcomes(self, records: Iterable[Json]) -> dict[int, Outcome]:
        found = {row.line: Outcome({}, NOT_RUN) for row in self.rows.values()}
        found |= {number: Outcome({}, error) for number, error in self.ragged.items()}
        found |= {number: Outcome({}, SKIPPED) for number in self.skipped}
        for record in records:
            if row := self.rows.get(record["digest"]):
                found[row.line] = self._outcome(record)
        return found

    def _outcome(self, record: Json) -> Outcome:
        if record["error"]:
            return Outcome({}, record["error"]["message"])
        text = record["response"]["body"]["choices"][0]["message"]["content"]
        if not self._schema:
            return Outcome({REPLY: text.strip()}, CUT if record["cut"] else "")
        if record["cut"]:
            return Outcome({}, f"{CUT}: {text}")
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            return Outcome({}, f"the reply cannot be read as JSON: {text}")
        return Outcome(value if isinstance(value, dict) else {REPLY: value})

    def _value_names(self, outcomes: dict[int, Outcome]) -> list[str]:
        """Return the schema's fields, and then any others that the replies have."""
        declared: Any = self._schema and self._schema["schema"].get("properties")
        names = dict(declared) if isinstance(declared, dict) else {}
        for outcome in outcomes.values():
            names |= outcome.values
        return list(names) or [REPLY]


def _unique(names: list[str], header: list[str]) -> list[str]:
    """Number each of the names that the header, or an earlier one of them, has taken."""
    taken = set(map(column_key, header))
    found = []
    for name in names:
        free, number = name, 1
        while column_key(free) in taken:
            number += 1
            free = f"{name}_{number}"
        taken.add(column_key(free))
        found.append(free)
    return found
