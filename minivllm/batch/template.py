"""Fill a prompt's `{column}` placeholders from a row of a spreadsheet."""

import re
import unicodedata
from collections.abc import Mapping

# Doubled braces stand for single ones. Braces around a quote are text, so JSON needs no escapes.
_FIELD = re.compile(r'\{\{(?P<literal>[^{}]*)\}\}|\{ *(?P<name>[^{}"\s][^{}"\n]*?) *\}')


def names_in(template: str) -> list[str]:
    return [match["name"] for match in _FIELD.finditer(template) if match["name"]]


def fill(template: str, cells: Mapping[str, str]) -> str:
    def value(match: re.Match[str]) -> str:
        return _tidy(cells[match["name"]]) if match["name"] else "{" + match["literal"] + "}"

    return _FIELD.sub(value, template)


def _tidy(cell: str) -> str:
    """Remove the differences that a reader of the cell cannot see, but a tokenizer can."""
    text = re.sub(r"\r\n?", "\n", cell).replace("\xa0", " ")
    return unicodedata.normalize("NFC", text).strip()
