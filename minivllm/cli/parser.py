"""The subcommands and their flags. Every setting is a flag too."""

from argparse import SUPPRESS, ArgumentParser

from minivllm import __version__
from minivllm.cli.sampling import add_sampling
from minivllm.cli.watch_flags import add_bench, add_tap
from minivllm.settings import LIVE_SETTINGS, EngineSettings, NamedSettings, Settings, choices_of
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
    add_sampling(generate)
    _add_settings(generate, EngineSettings)

    chat = command("chat", "Talk to a running server.")
    chat.add_argument("--url", help="The server. Unset: the one at the settings' host and port.")
    chat.add_argument("--system", help="A system message.")
    add_sampling(chat)
    _add_settings(chat, Settings, "host", "port", "api_key")

    batch = command(
        "batch", "Answer a JSONL file of requests, with no server. Repeat it to resume."
    )
    batch.add_argument("input", help="A prompt, messages or an OpenAI batch line on each line.")
    batch.add_argument("output", help="The results, in the order in which they end.")
    add_sampling(batch)
    _add_settings(batch, NamedSettings)

    _add_admin(command("admin", "Change a running server. It answers when the change is done."))

    tap = command("tap", "Watch the messages between a running server's processes.")
    add_tap(tap)
    _add_settings(tap, Settings, "host", "port", "api_key")

    add_bench(command("bench", "Measure servers that have OpenAI's API, side by side."))

    stage = command("stage", "Run one of the five processes, as the Procfile does.")
    stage.add_argument("name", choices=STAGES)
    _add_settings(stage, Settings)
    return parser


def _add_admin(admin: ArgumentParser) -> None:
    def add_server(parser: ArgumentParser) -> ArgumentParser:
        parser.argument_default = SUPPRESS  # so that they may come before or after the action
        parser.add_argument("--url", help="The server. Unset: the one at the settings' port.")
        _add_settings(parser, Settings, "host", "port", "admin_key")
        return parser

    actions = add_server(admin).add_subparsers(dest="action", required=True, metavar="ACTION")

    def action(name: str, summary: str) -> ArgumentParser:
        return add_server(actions.add_parser(name, help=summary, description=summary))

    action("status", "Print the statistics.")
    action("workers", "Set the number of workers.").add_argument("count", type=int)
    swap = action("model", "Swap the model.")
    swap.add_argument("model", help="A hub name, a URL or a folder.")
    swap.add_argument("--revision", help="A hub model's branch, tag or commit.")
    action("config", "Change live settings, and print them all.").add_argument(
        "changes", nargs="*", default=[], metavar="NAME=VALUE", help=", ".join(LIVE_SETTINGS)
    )
    action("save", "Save the prefix cache under a name.").add_argument("name")
    action("load", "Restore a saved prefix cache.").add_argument("name")


def _add_settings(parser: ArgumentParser, kind: type[EngineSettings], *only: str) -> None:
    group = parser.add_argument_group("settings (also MINIVLLM_<NAME>, or in the TOML file)")
    group.add_argument("--config", metavar="FILE", help="A TOML file of settings.")
    for name, field in kind.model_fields.items():
        if name in only or not only:
            plain = field.default not in (None, ()) and field.default_factory is None
            text = f"{field.description} Default: {field.default}." if plain else field.description
            values = "|".join(choices_of(name)) or "VALUE"
            flag = group.add_argument(f"--{name.replace('_', '-')}", metavar=values, help=text)
            if field.annotation is bool:
                flag.nargs, flag.const = "?", "true"
