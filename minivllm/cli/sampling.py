"""The sampling flags that `generate`, `chat` and `batch` share."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from minivllm.errors import RequestError

FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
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


def add_sampling_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("sampling")
    for name, (text, options) in FLAGS.items():
        group.add_argument(f"--{name.replace('_', '-')}", help=text, **options)


def take_sampling(options: dict[str, Any]) -> dict[str, Any]:
    """Remove the sampling flags from `options`, and return the given ones as checked fields."""
    from minivllm.api.checks import parse_json  # here, since every stage builds the parser
    from minivllm.api.params import SamplingParams

    fields = {name: value for name in FLAGS if (value := options.pop(name)) is not None}
    if path := fields.pop("json_schema", None):
        try:
            schema = parse_json(Path(path).read_bytes(), path)
        except OSError as error:
            raise RequestError(f"cannot read {path}: {error.strerror}") from None
        fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    SamplingParams(**fields)
    return fields
