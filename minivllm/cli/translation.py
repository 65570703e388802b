"""Rewrite the arguments of `serve` from other servers' flags to ours."""

from collections import deque
from collections.abc import Mapping

from minivllm.cli.spellings import LLAMA_SERVER, OLLAMA, VLLM, Spelling
from minivllm.errors import SettingsError

BY_FLAG = {name: each for each in (*VLLM, *LLAMA_SERVER) for name in each.names.split()}


def flag_of(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"


def translate(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Return our arguments, and notes for the log. Raise SettingsError for what we lack."""
    ours, notes = list[str](), list[str]()
    left = deque(arguments)
    # Where the model has yet to come, a flag that takes several values must not take it too.
    has_model = bool(arguments) and not _is_flag(arguments[0])
    has_model |= any(each.partition("=")[0] in ("--model", "-m", "-hf") for each in arguments)
    while left:
        argument = left.popleft()
        flag, equals, attached = argument.partition("=")
        flag = flag.replace("_", "-") if flag.startswith("--") else flag
        if not (spelling := BY_FLAG.get(flag)):
            ours.append(flag + equals + attached)
            continue
        values = [attached] if equals else _take_values(spelling, left, has_model)
        changes = _changes(flag, spelling, values)
        ours += [f"{flag_of(name)}={value}" for name, value in changes.items()]
        if not spelling.to:
            notes.append(f"{flag} is not needed" + f": {spelling.note}" * (not spelling.lacking))
        elif spelling.note:
            notes.append(f"{flag} sets {spelling.to}: {spelling.note}")
    return ours, notes


def unread_variables(environment: Mapping[str, str]) -> list[str]:
    found = (each for each in OLLAMA if environment.get(each.names))
    return [f"{each.names} is not read; ours is {flag_of(each.to)}" for each in found]


def _is_flag(argument: str) -> bool:
    return argument.startswith("-") and not argument[1:2].isdigit()


def _take_values(spelling: Spelling, left: deque[str], has_model: bool) -> list[str]:
    most = {0: 0, 1: 1, "?": 1, "+": len(left) if has_model else 1}[spelling.arity]
    if spelling.arity == "?" and not spelling.lacking and left:
        most = left[0] in ("on", "off", "auto")  # anything else is the model
    values: list[str] = []
    while left and len(values) < most and not _is_flag(left[0]):
        values.append(left.popleft())
    return values


def _changes(flag: str, spelling: Spelling, values: list[str]) -> Mapping[str, str]:
    given = " ".join([flag, *values[:1]])
    if spelling.lacking:
        if not (values and values[0].lower() in spelling.harmless):
            raise SettingsError(f"{flag} is not supported: {spelling.note}")
    elif spelling.arity in (1, "+") and not values:
        raise SettingsError(f"{flag} needs a value")
    elif spelling.arity == 0 and values:
        raise SettingsError(f"{flag} takes no value")
    try:
        if spelling.convert:
            return spelling.convert(values)
    except ValueError as error:
        raise SettingsError(f"{given} is not supported: {error}") from None
    return {spelling.to: values[0]} if spelling.to else {}
