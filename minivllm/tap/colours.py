"""A colour for each process. Plain escape codes, since a live tap must be cheap."""

import os
import sys

CODES = {"frontend": 36, "tokenizer": 32, "scheduler": 33, "worker": 35, "detokenizer": 34}
BOLD, FAINT, RED = 1, 2, 31


class Paint:
    def __init__(self) -> None:
        wanted = sys.stdout.isatty() or os.environ.get("FORCE_COLOR")
        self._on = wanted and not os.environ.get("NO_COLOR")

    def __call__(self, text: str, code: int) -> str:
        return f"\x1b[{code}m{text}\x1b[0m" if self._on else text

    def process(self, text: str, name: str) -> str:
        return self(text, CODES.get(name.partition("-")[0], 39))
