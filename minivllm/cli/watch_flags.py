"""The flags of `tap` and `bench`. Every stage builds the parser, so this imports neither."""

import math
import re
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from typing import Any

MOST = 1_000_000  # of any count


def add_tap(tap: ArgumentParser) -> None:
    tap.add_argument("--read", metavar="FILE", help="Take the messages from a recording.")
    tap.add_argument("--seconds", type=_above_zero, help="Stop after this long.")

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

    again = tap.add_argument_group("replay")
    again.add_argument("--replay", action="store_true", help="Send --read's requests again.")
    again.add_argument("--url", help="The server. Unset: the one at the settings' host and port.")
    again.add_argument("--speed", type=_above_zero, help="2 halves the time between requests.")


def add_bench(bench: ArgumentParser) -> None:
    add = bench.add_argument
    about = "Servers, by URL or local port. Unset: the one at the settings' host and port."
    add("servers", nargs="*", metavar="[NAME=]URL", help=about)
    add("--config", metavar="FILE", help="A TOML file of settings, for that server.")
    each: dict[str, Any] = {"action": "append", "default": []}
    add("--model", **each, help="Once, or once for each server. Unset: the first that it lists.")
    add("--api-key", **each, type=_key, help="Once, or once for each server.")
    add("--rounds", type=_whole(1), default=3, help="Default: 3.")
    add("--timeout", type=_above_zero, default=600, help="Seconds for a reply. Default: 600.")
    add("--json", metavar="FILE", nargs="?", const="-", help="All the figures. No FILE is stdout.")
    add("--plot", metavar="FILE", help="Latency against throughput, as PNG, SVG or PDF.")

    add = bench.add_argument_group(
        "the work (unset: 8 clients, 32-96 tokens in and out)"
    ).add_argument
    presets = ("solo", "crowd", "prefill", "prefix")
    add("--workload", nargs="+", type=str.lower, choices=presets, default=[], help="Presets.")
    add("--concurrency", nargs="+", type=_whole(1), metavar="N", help="Requests open at once.")
    add("--rate", nargs="+", type=_above_zero, help="Arrivals a second, at random moments.")
    add("--requests", type=_whole(1), metavar="N", help="In a round. Unset: enough for the load.")
    add("--prompt-tokens", type=_span, metavar="N[-M]", help="After the shared prefix.")
    add("--output-tokens", type=_span, metavar="N[-M]", help="With 1, prompt tokens are counted.")
    add("--shared-prefix", type=_whole(0), metavar="N", help="Tokens that begin every prompt.")
    add("--temperature", type=_finite, help="Unset: 0, which is greedy.")
    add("--top-p", type=_finite)
    add("--top-k", type=int)
    add("--form", type=str.lower, choices=("ids", "text", "chat"), help="Of prompts. Unset: ids.")


def _finite(text: str) -> float:
    try:
        if math.isfinite(value := float(text)):
            return value
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text!r} is not a number")


def _above_zero(text: str) -> float:
    if (value := _finite(text)) <= 0:
        raise ArgumentTypeError("it must be above 0")
    return value


def _whole(least: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not (re.fullmatch(r"\s*\d{1,9}\s*", text) and least <= int(text) <= MOST):
            raise ArgumentTypeError(f"{text!r} is not a whole number from {least} to {MOST:,}")
        return int(text)

    return read


def _span(text: str) -> tuple[int, int]:
    ends = [_whole(1)(end) for end in text.split("-", 1)]
    return min(ends), max(ends)


def _key(text: str) -> str:
    if not re.fullmatch("[!-~]*", text.strip()):
        raise ArgumentTypeError("it must be printable ASCII with no spaces")
    return text.strip()
