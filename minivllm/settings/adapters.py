"""The LoRA adapters that a model offers, by name."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from minivllm.settings.values import UserPath, from_json, matching

MAX_ADAPTERS = 64

AdapterName = Annotated[str, matching(r"[\w.:@/-]{1,128}", "up to 128 letters, digits or _.:@/-")]


def _as_table(given: Any) -> Any:
    """Take a list, perhaps with commas, of `NAME=PATH`."""
    given = from_json(given)
    listed = given.split(",") if isinstance(given, str) else given
    if not (isinstance(listed, list) and all(isinstance(each, str) for each in listed)):
        return given
    pairs = [[part.strip() for part in each.split("=", 1)] for each in listed if each.strip()]
    if not all(len(pair) == 2 and pair[1] for pair in pairs):
        raise ValueError("Each must be like NAME=PATH")
    _refuse_repeats([name for name, _ in pairs])
    return dict(pairs)


def _refuse_repeats(names: Any) -> Any:
    if len({name.lower() for name in names}) < len(names):
        raise ValueError("Two have the same name")
    return names


Adapters = Annotated[
    dict[AdapterName, UserPath],
    Field(max_length=MAX_ADAPTERS),
    BeforeValidator(_as_table),
    AfterValidator(_refuse_repeats),
]
