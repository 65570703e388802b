"""Turn the bytes of a file that a person saved into text, and explain its usual slips."""

import math
import re

from charset_normalizer import from_bytes

WINDOWS_1252 = "cp1252"
# With every code page allowed, a short Western text is often taken for another language.
USUAL = ["utf_8", "utf_16", WINDOWS_1252]
WIDE = ["utf_16", "utf_32", "utf_16_le", "utf_16_be"]  # the last two would fit almost any bytes
SLIPS = {  # which a JSON or TOML parser reports only by their position
    r"^\s*```": "a Markdown code fence",
    r"^\s*(#|//|;)": "a comment of a kind that the format lacks",
    r",\s*[\]}]|,\s*$": "a comma with nothing after it",
    r"(^|[=:{\[,])\s*[\u201c\u201d\u201e\u2018]": "curly quotes",
    r"\xa0": "a no-break space",
}


def decode_with_encoding(data: bytes) -> tuple[str, str]:
    """Return the text, without a byte order mark, and its encoding; or raise UnicodeError."""
    allowed = WIDE if b"\0" in data[:4] else USUAL
    matches = from_bytes(data, threshold=math.inf, cp_isolation=allowed, preemptive_behaviour=False)
    if not matches:
        raise UnicodeError("it is not UTF-8, UTF-16 or Windows-1252")
    # The library ranks by how much a reading looks like prose, which valid UTF-8 need not.
    best = min(matches, key=lambda match: match.encoding != "utf_8")
    return str(best), best.encoding


def decode(data: bytes) -> str:
    return decode_with_encoding(data)[0]


def slip_in(line: str) -> str:
    """Return a likely reason why a line did not parse, to end an error's message with."""
    slip = next((name for pattern, name in SLIPS.items() if re.search(pattern, line)), None)
    return f"; the line has {slip}" if slip else ""
