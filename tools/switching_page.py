"""Write the tables of docs/switching.md from the code: `python -m tools.switching_page`."""

import re
from pathlib import Path

from minivllm.cli import spellings
from minivllm.cli.translation import flag_of

PAGE = Path(__file__).resolve().parents[1] / "docs/switching.md"
TABLE = re.compile(r"(?m)^(<!-- spellings\.(\w+) -->\n)(\|.*\n)*")


def row(spelling: spellings.Spelling) -> str:
    names = ", ".join(f"`{name}`" for name in spelling.names.split())
    note = re.sub(r"(?<![\w-])(--?[a-z][\w-]*)", r"`\1`", spelling.note)
    if spelling.to:
        ours = f"`{flag_of(spelling.to)}`" + f": {note}" * bool(note)
    elif spelling.lacking:
        but = f", unless it is {', '.join(spelling.harmless)}" * bool(spelling.harmless)
        ours = f"**Refused**{but}: {note}."
    else:
        ours = f"Not needed: {note}."
    return f"| {names} | {ours} |\n"


def page() -> str:
    def table(found: re.Match[str]) -> str:
        rows = "".join(map(row, getattr(spellings, found[2])))
        return f"{found[1]}| theirs | here |\n| --- | --- |\n{rows}"

    return TABLE.sub(table, PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(page())
