"""The `minivllm` command. Each subcommand's module is imported only when it runs."""

import importlib
import io
import os
import select
import sys

from minivllm import supervisor
from minivllm.errors import MinivllmError


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    name = arguments[1] if arguments[:1] == ["stage"] and arguments[1:] else ""
    if supervisor.is_needed(name):  # before the imports below, which it would only hold in memory
        return supervisor.Supervisor(name, arguments).run()
    from minivllm.cli.parser import parse
    from minivllm.utils.terminal import print_note

    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may lack a character of the text
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        options = parse(arguments)
        command = options.pop("command")
        if command == "stage" and supervisor.is_needed(options["name"]):  # its flags came first
            return supervisor.Supervisor(options["name"], arguments).run()
        return int(importlib.import_module(f"minivllm.cli.{command}").run(options))
    except MinivllmError as error:
        if arguments[0] != "stage" or select.select([], [2], [], 1)[1]:  # a log may have no reader
            print_note(f"minivllm: {error}")
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `minivllm tap | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
