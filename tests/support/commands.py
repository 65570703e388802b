"""Run a `minivllm` command in this process."""

from minivllm.cli import main


def run(capsys, *arguments):
    """Return the command's exit code, stdout and stderr."""
    try:
        code = main(list(map(str, arguments)))
    except SystemExit as exit:
        code = exit.code
    return code, *capsys.readouterr()
