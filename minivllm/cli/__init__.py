"""The `minivllm` command. Each subcommand's module is imported only when it runs."""

import importlib
import io
import os
import sys

from minivllm.cli.parser import build_parser
from minivllm.errors import MinivllmError
from minivllm.utils.terminal import print_note


def main(arguments: list[str] | None = None) -> int:
    options = vars(build_parser().parse_args(arguments))
    command = options.pop("command")
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may lack a character of the text
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(importlib.import_module(f"minivllm.cli.{command}").run(options))
    except MinivllmError as error:
        print_note(f"minivllm: {error}")
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `minivllm tap | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
