"""Print a model's text."""

import sys

from minivllm.utils.logs import printable


def show(text: str) -> None:
    print(printable(text, keep="\n\t") if sys.stdout.isatty() else text, end="", flush=True)
