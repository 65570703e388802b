"""The subcommands and their flags. Every setting is a flag too."""

from argparse import ArgumentParser

from minivllm import __version__
from minivllm.settings import EngineSettings, Settings
from minivllm.wire.messages import STAGES


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="minivllm", description="A small, fast LLM inference server.")
    parser.add_argument("--version", action="version", version=f"minivllm {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    _add_settings(command("serve", "Start the server's five processes."), Settings)

    generate = command("generate", "Stream one completion to stdout, with no server.")
    generate.add_argument("--prompt", required=True, help="The text to continue; - reads stdin.")
    generate.add_argument("--max-tokens", type=int, help="Unset: the rest of the context.")
    generate.add_argument("--temperature", type=float, help="0 is greedy.")
    generate.add_argument("--top-k", type=int, help="Sample among this many tokens.")
    generate.add_argument("--top-p", type=float, help="Sample within this much probability.")
    generate.add_argument("--seed", type=int, help="The same seed gives the same text.")
    generate.add_argument("--stop", action="append", help="End before this text. May be repeated.")
    generate.add_argument("--ignore-eos", action="store_true", help="Go on past an end token.")
    _add_settings(generate, EngineSettings)

    tap = command("tap", "Print the messages between a running server's processes.")
    tap.add_argument("--json", action="store_true", help="One JSON object a line, unabridged.")
    _add_settings(tap, Settings, only="port")

    stage = command("stage", "Run one of the five processes, as the Procfile does.")
    stage.add_argument("name", choices=STAGES)
    _add_settings(stage, Settings)
    return parser


def _add_settings(parser: ArgumentParser, kind: type[EngineSettings], only: str = "") -> None:
    group = parser.add_argument_group("settings (also MINIVLLM_<NAME>, or in the TOML file)")
    group.add_argument("--config", metavar="FILE", help="A TOML file of settings.")
    for name, field in kind.model_fields.items():
        if only in ("", name):
            plain = field.default is not None and field.default_factory is None
            text = f"{field.description} Default: {field.default}." if plain else field.description
            flag = group.add_argument(f"--{name.replace('_', '-')}", metavar="VALUE", help=text)
            if field.annotation is bool:
                flag.nargs, flag.const = "?", "true"
