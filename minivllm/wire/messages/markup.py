"""How a model marks reasoning, content and tool calls, as learnt from its chat template.

A *marker* is the text between two of those. It may hold the slots {name}, {id}, {index} and {key}.
"""

from typing import Literal

from msgspec import Struct


class ValueFormat(Struct):
    """What stands round an argument's value, from the end of its key."""

    opener: str
    closer: str
    types: list[str]  # the JSON types that are written so


class CallFormat(Struct, omit_defaults=True):
    """Calls are written: a start, (head, arguments, tail) with `between` those, and `end`."""

    # object: a JSON object holds the name and the arguments. json: only the arguments are JSON.
    # pairs: each argument has markers of its own.
    layout: Literal["object", "json", "pairs"]
    first: list[str]  # the starts of a call that no content comes before
    anywhere: list[str]  # the starts that may also follow content
    head: str
    between: str | None  # None if the model writes one call a reply
    end: str
    tail: str = ""  # of an object, as are the next two
    name_key: str = "name"
    arguments_key: str = "arguments"
    first_key: str = ""  # of pairs, as are the rest: what comes before the first key
    next_key: str = ""
    values: list[ValueFormat] = []
    quote: str = ""  # a tag that stands for a quotation mark


class Markup(Struct, omit_defaults=True):
    harmony: bool = False  # gpt-oss's channels, in place of the next five
    think: str = ""
    end_think: str = ""
    openers: list[str] = []  # of content
    closers: list[str] = []
    calls: CallFormat | None = None
    tags: list[str] = []  # the special tokens in all of these, which must reach the parsers
