"""The subcommands and their flags. Every stage builds this parser, so it imports no command."""

import contextlib
import math
import re
from argparse import SUPPRESS, Action, ArgumentError, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from minivllm import __version__
from minivllm.cli.translation import flag_of, translate
from minivllm.errors import RequestError, SettingsError
from minivllm.settings import LIVE_SETTINGS, EngineSettings, NamedSettings, Settings, choices_of
from minivllm.wire.messages import STAGES

MAX_COUNT = 1_000_000
LIST_FLAGS = (  # their values have commas between them
    *("cors_origins", "allowed_hosts", "allowed_media_domains"),
    *("model_aliases", "models", "adapters"),
)
CLIENT_SETTINGS = ("host", "port", "api_key", "tls_cert")  # by which a command finds the server
ONCE_FLAGS = ("config", "keys", "admin_key")  # a second one would be taken to add to the first
SAMPLING_FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "max_tokens": ("The most tokens that a reply may have.", {"type": int}),
    "temperature": ("0 is greedy.", {"type": float}),
    "top_k": ("Sample among this many tokens.", {"type": int}),
    "top_p": ("Sample within this much probability.", {"type": float}),
    "min_p": ("Leave out tokens below this share of the best one's probability.", {"type": float}),
    "repetition_penalty": ("Above 1, tokens seen before are less likely.", {"type": float}),
    "presence_penalty": ("Taken once from each token in the reply.", {"type": float}),
    "frequency_penalty": ("Taken for each time that a token is in the reply.", {"type": float}),
    "seed": ("The same seed gives the same text.", {"type": int}),
    "stop": ("End before this text. May be repeated.", {"action": "append"}),
    "ignore_eos": ("Go on past an end token.", {"action": "store_true", "default": None}),
    "json_schema": ("A file with a JSON schema that the reply must follow.", {"metavar": "FILE"}),
}


def parse(arguments: list[str]) -> dict[str, Any]:
    """Return the options by name, with the subcommand's under "command"."""
    notes: list[str] = []
    if arguments[:1] in (["serve"], ["doctor"]):
        ours, notes = translate(arguments[1:])
        arguments = [arguments[0], *ours]
    options = vars(build_parser().parse_args(arguments))
    if (model := options.pop("named_model", None)) is not None:
        if options["model"] not in (None, model):
            raise SettingsError("the model is named twice: by itself, and with --model")
        options["model"] = model
    return options | {"notes": notes} if options["command"] == "serve" else options


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="minivllm", description="A small, fast LLM inference server.")
    parser.add_argument("--version", action="version", version=f"minivllm {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    serve = command("serve", "Start the server's five processes.")
    serve.epilog = "vLLM's and llama-server's common flags work too: see docs/switching.md."
    _add_settings(_add_model(serve), Settings)

    generate = command("generate", "Stream one completion to stdout, with no server.")
    generate.add_argument("--prompt", required=True, help="The text to continue; - reads stdin.")
    _add_sampling(generate)
    _add_settings(_add_model(generate), EngineSettings)

    chat = command("chat", "Talk to MODEL, with no server; or without one, to a running server.")
    chat.add_argument("--url", help="The server. Unset: the one at the settings' host and port.")
    chat.add_argument("--system", help="A system message.")
    _add_sampling(chat)
    _add_settings(_add_model(chat), Settings, *EngineSettings.model_fields, *CLIENT_SETTINGS)

    _add_batch(
        command("batch", "Answer a JSONL, CSV or TSV file, with no server. Repeat to resume.")
    )

    pull = _add_model(command("pull", "Download a model."))
    _add_settings(pull, EngineSettings, "model", "revision", "precision", "device", "state_dir")
    listing = command("list", "List the downloaded models and our caches, with their sizes.")
    _add_settings(listing, EngineSettings, "state_dir")
    prune = command("prune", "Delete packed weights and caches. Models and snapshots stay.")
    prune.add_argument("--dry-run", action="store_true", help="Only say what would go.")
    _add_settings(prune, EngineSettings, "state_dir")

    doctor = command("doctor", "Describe this machine, and find out whether the server can start.")
    doctor.add_argument("--json", action="store_true", help="For a bug report. It has no key.")
    _add_settings(_add_model(doctor), Settings)

    _add_admin(command("admin", "Change a running server. It answers when the change is done."))

    tap = command("tap", "Watch the messages between a running server's processes.")
    _add_tap(tap)
    _add_settings(tap, Settings, *CLIENT_SETTINGS)

    _add_bench(command("bench", "Measure servers that have OpenAI's API, side by side."))

    stage = command("stage", "Run one of the five processes, as the Procfile does.")
    stage.add_argument("name", choices=STAGES)
    _add_settings(stage, Settings)
    return parser


def _add_model(parser: ArgumentParser) -> ArgumentParser:
    parser.add_argument("named_model", nargs="?", metavar="MODEL", help="The same as --model.")
    return parser


def _add_batch(batch: ArgumentParser) -> None:
    add = batch.add_argument
    add("input", help="JSONL with a request on each line, or with --prompt a CSV or TSV file.")
    add("output", help="JSONL results as they end, or the spreadsheet with more columns.")
    add("--rerun-cut", action="store_true", help="Run rows again whose reply was cut short.")

    add = batch.add_argument_group("spreadsheets").add_argument
    add("--prompt", metavar="TEXT", help="Each row's prompt, where {name} is its cell in a column.")
    add("--system", metavar="TEXT", help="A system message, which may name columns too.")
    add("--encoding", help="The input's, such as cp1251. Unset: Unicode or Windows-1252.")
    _add_sampling(batch)
    _add_settings(batch, NamedSettings)


def _add_admin(admin: ArgumentParser) -> None:
    def add_server(parser: ArgumentParser) -> ArgumentParser:
        parser.argument_default = SUPPRESS  # these flags may come before or after the action
        parser.add_argument("--url", help="The server. Unset: the one at the settings' port.")
        _add_settings(parser, Settings, "host", "port", "admin_key", "tls_cert")
        return parser

    actions = add_server(admin).add_subparsers(dest="action", required=True, metavar="ACTION")

    def action(name: str, summary: str) -> ArgumentParser:
        return add_server(actions.add_parser(name, help=summary, description=summary))

    action("status", "Print the statistics.")
    action("workers", "Set the number of workers.").add_argument("count", type=int)
    swap = action("model", "Swap the model.")
    swap.add_argument("model", help="A hub name, a URL, a folder or a GGUF file.")
    swap.add_argument("--revision", help="A hub model's branch, tag or commit.")
    action(
        "config", "Change live settings, and print them all. NAME=null unsets one."
    ).add_argument(
        "changes", nargs="*", default=[], metavar="NAME=VALUE", help=", ".join(LIVE_SETTINGS)
    )
    action("keys", "Print the named keys' limits and usage, or replace the keys.").add_argument(
        "file", nargs="?", default=None, help="A config file, whose [keys.NAME] tables are taken."
    )
    adapter = action("load-adapter", "Load a LoRA adapter, or replace the one with this name.")
    adapter.add_argument("name")
    adapter.add_argument("path", help="A PEFT folder.")
    adapter.add_argument("--base", help="The model that it is for. Unset: the main one.")
    action("unload-adapter", "Unload an adapter, once its requests end.").add_argument("name")
    action("save", "Save the prefix cache under a name.").add_argument("name")
    action("load", "Restore a saved prefix cache.").add_argument("name")


class _Setting(Action):
    """A repeated flag adds to a list of values, and replaces a single value."""

    def __call__(self, _: ArgumentParser, found: Namespace, value: Any, __: Any = None) -> None:
        if (before := getattr(found, self.dest, None)) is not None:
            if self.dest in ONCE_FLAGS:
                raise ArgumentError(self, "it may be given only once")
            if self.dest in LIST_FLAGS:
                value = f"{before},{value}"
            elif self.dest == "api_key":
                value = [*([before] if isinstance(before, str) else before), value]
        setattr(found, self.dest, value)


def _add_settings(parser: ArgumentParser, kind: type[EngineSettings], *only: str) -> None:
    """Add a flag for each setting, or for those in `only`."""
    group = parser.add_argument_group("settings (also MINIVLLM_<NAME>, or in the TOML file)")
    group.add_argument("--config", action=_Setting, metavar="FILE", help="A TOML file of settings.")
    for name, field in kind.model_fields.items():
        if name in only or not only:
            plain = field.default not in (None, ()) and field.default_factory is None
            text = f"{field.description} Default: {field.default}." if plain else field.description
            values = "|".join(choices_of(name)) or "VALUE"
            flag = group.add_argument(flag_of(name), action=_Setting, metavar=values, help=text)
            if field.annotation is bool:
                flag.nargs = "?"
                flag.const = "true"


def _add_sampling(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("sampling")
    for name, (text, options) in SAMPLING_FLAGS.items():
        group.add_argument(flag_of(name), help=text, **options)


def take_sampling(options: dict[str, Any]) -> dict[str, Any]:
    """Remove the sampling flags from `options`, and return the given ones as checked fields."""
    from minivllm.api.checks import parse_json  # here, since every stage builds the parser
    from minivllm.api.params import SamplingParams

    fields = {name: value for name in SAMPLING_FLAGS if (value := options.pop(name)) is not None}
    if path := fields.pop("json_schema", None):
        try:
            schema = parse_json(Path(path).read_bytes(), path)
        except OSError as error:
            raise RequestError(f"cannot read {path}: {error.strerror}") from None
        fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    SamplingParams(**fields)
    return fields


def _add_tap(tap: ArgumentParser) -> None:
    tap.add_argument("--read", metavar="FILE", help="Take the messages from a recording.")
    tap.add_argument("--seconds", type=_positive, help="Stop after this long.")

    filters = tap.add_argument_group("filters (each may be repeated)")
    for flag, value, text in (
        ("--request", "ID", "A request's id, or its beginning."),
        ("--prompt", "TEXT", "Follow each request whose prompt has this text."),
        ("--edge", "FROM:TO", "Such as scheduler:worker. One name alone means to and from it."),
        ("--type", "NAME", "Such as Step, or several with commas."),
    ):
        filters.add_argument(flag, metavar=value, action="append", default=[], help=text)

    views = tap.add_argument_group("views (unset: a line for each message)")
    for flag, text in (
        ("--all", "The lines, with heartbeats and statistics too."),
        ("--json", "One JSON object a line, unabridged."),
        ("--timeline", "Where each request's time went, as it ends."),
        ("--summary", "Rates and sizes for each edge, at the end."),
    ):
        views.add_argument(flag, action="store_true", help=text)
    views.add_argument("--record", metavar="FILE", help="Write a recording, in a new file.")
    views.add_argument("--perfetto", metavar="FILE", help="Write a trace, in a new JSON file.")

    replay = tap.add_argument_group("replay")
    replay.add_argument("--replay", action="store_true", help="Send --read's requests again.")
    replay.add_argument("--url", help="The server. Unset: the one at the settings' host and port.")
    replay.add_argument("--speed", type=_positive, help="2 halves the time between requests.")


def _add_bench(bench: ArgumentParser) -> None:
    add = bench.add_argument
    about = "Servers, by URL or local port. Unset: the one at the settings' host and port."
    add("servers", nargs="*", metavar="[NAME=]URL", help=about)
    add("--config", metavar="FILE", help="A TOML file of settings, for that server.")
    each: dict[str, Any] = {"action": "append", "default": []}
    add("--model", **each, help="Once, or once for each server. Unset: the first that it lists.")
    add("--api-key", **each, type=_key, help="Once, or once for each server.")
    add("--rounds", type=_count(1), default=3, help="Default: 3.")
    add("--timeout", type=_positive, default=600, help="Seconds for a reply. Default: 600.")
    add("--json", metavar="FILE", nargs="?", const="-", help="All the figures. No FILE is stdout.")
    add("--plot", metavar="FILE", help="Latency against throughput, as PNG, SVG or PDF.")

    work = bench.add_argument_group("the work (unset: 8 clients, 32-96 tokens in and out)")
    add = work.add_argument
    presets = ("solo", "crowd", "prefill", "prefix")
    add("--workload", nargs="+", type=str.lower, choices=presets, default=[], help="Presets.")
    add("--concurrency", nargs="+", type=_count(1), metavar="N", help="Requests open at once.")
    add("--rate", nargs="+", type=_positive, help="Arrivals a second, at random moments.")
    add("--requests", type=_count(1), metavar="N", help="In a round. Unset: enough for the load.")
    add("--prompt-tokens", type=_range, metavar="N[-M]", help="After the shared prefix.")
    add("--output-tokens", type=_range, metavar="N[-M]", help="With 1, prompt tokens are counted.")
    add("--shared-prefix", type=_count(0), metavar="N", help="Tokens that begin every prompt.")
    add("--temperature", type=_finite, help="Unset: 0, which is greedy.")
    add("--top-p", type=_finite)
    add("--top-k", type=int)
    add("--form", type=str.lower, choices=("ids", "text", "chat"), help="Of prompts. Unset: ids.")


def _finite(text: str) -> float:
    with contextlib.suppress(ValueError):
        if math.isfinite(value := float(text)):
            return value
    raise ArgumentTypeError(f"{text!r} is not a number")


def _positive(text: str) -> float:
    if (value := _finite(text)) <= 0:
        raise ArgumentTypeError("it must be above 0")
    return value


def _count(least: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not (re.fullmatch(r"\s*\d{1,9}\s*", text) and least <= int(text) <= MAX_COUNT):
            raise ArgumentTypeError(f"{text!r} is not a whole number from {least} to {MAX_COUNT:,}")
        return int(text)

    return read


def _range(text: str) -> tuple[int, int]:
    ends = [_count(1)(end) for end in text.split("-", 1)]
    return min(ends), max(ends)


def _key(text: str) -> str:
    if not re.fullmatch("[!-~]*", text.strip()):
        raise ArgumentTypeError("it must be printable ASCII with no spaces")
    return text.strip()
