"""Where a setting's value comes from: flag, then environment, then TOML file.

pydantic-settings cannot say where a bad value was set, nor read a file with a byte order mark.
"""

import difflib
import json
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from minivllm.errors import SettingsError
from minivllm.settings.table import EngineSettings, Settings
from minivllm.settings.values import usual_name
from minivllm.utils.logs import configure_logs, log, route_library_logs
from minivllm.utils.text import decode, slip_in

PREFIX = "MINIVLLM_"
CONFIG_VERSION = 1

Kind = TypeVar("Kind", bound=EngineSettings)
Sourced = dict[str, tuple[Any, str]]  # name: (value, where it was set)


def load_settings(
    kind: type[Kind], given: Mapping[str, Any], environ: Mapping[str, str] = os.environ
) -> Kind:
    """`given` holds flags or keyword arguments, with `config` for the file; None means unset."""
    given = {name: value for name, value in given.items() if value is not None}
    config = given.pop("config", None) or environ.get(PREFIX + "CONFIG")
    _refuse_unknown(given, kind.model_fields, "")
    values = _from_file(Path(config).expanduser()) if config else {}
    for name in Settings.model_fields:
        if value := environ.get(PREFIX + name.upper()):
            values[name] = (value, f" in {PREFIX}{name.upper()}")
    values |= {name: (value, "") for name, value in given.items()}
    return _validate(kind, {name: values[name] for name in kind.model_fields if name in values})


def configure_process(kind: type[Kind], given: Mapping[str, Any], warn: bool = True) -> Kind:
    """Load the settings and set up logging by them, as a process does first."""
    settings = load_settings(kind, given)
    configure_logs(settings.log_level, settings.log_format)
    route_library_logs()
    for name in unknown_variables() if warn else ():
        log.warning("this variable names no setting", variable=name)
    return settings


def read_keys(path: Path) -> Any:
    """Return the `[keys.NAME]` tables of a config file, for the server to check."""
    if "keys" not in (values := _from_file(path)):
        raise SettingsError(f"{path} has no [keys.NAME] table; `[keys]` alone removes every key")
    return json.loads(_as_text(values["keys"][0]))


def changed_settings(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """A change to None unsets its setting."""
    values = settings.model_dump(exclude_unset=True) | dict(changes)
    return _validate(Settings, {name: (v, "") for name, v in values.items() if v is not None})


def as_environment(settings: EngineSettings) -> dict[str, str]:
    """Return the variables that give a child process these same settings."""
    chosen = settings.model_dump(exclude_none=True, exclude_unset=True)
    texts = {name: _as_text(value) for name, value in chosen.items()}
    return {PREFIX + name.upper(): text for name, text in (texts | {"config": ""}).items()}


def unknown_variables(environ: Mapping[str, str] = os.environ) -> list[str]:
    """Return likely typos. They are not errors, as Kubernetes makes such names for a service."""
    known = {PREFIX + name.upper() for name in (*Settings.model_fields, "config")}
    return sorted(name for name in environ if name.startswith(PREFIX) and name not in known)


def _as_text(value: Any) -> str:
    if isinstance(value, dict | list):
        return json.dumps(value, default=str)
    return ",".join(value) if isinstance(value, tuple) else str(value)


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        lines = re.split(r"\r\n?|\n", decode(path.read_bytes()))
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", error)
        raise SettingsError(f"cannot read the config file {path}: {cause}") from error
    try:
        return tomllib.loads("\n".join(lines))
    except ValueError as error:
        at = re.search(r"\(at line (\d+), column \d+\)$", str(error))
        slip = slip_in(lines[int(at[1]) - 1]) if at else ""
        raise SettingsError(f"{path} is not valid TOML: {error}{slip}") from error


def _from_file(path: Path) -> Sourced:
    table = {usual_name(name): value for name, value in _read_toml(path).items()}
    if str(version := table.pop("version", CONFIG_VERSION)) != str(CONFIG_VERSION):
        raise SettingsError(
            f"{path} has version {version!r}; this minivllm reads version {CONFIG_VERSION}"
        )
    _refuse_unknown(table, Settings.model_fields, f" in {path}")
    return {name: (value, f" in {path}") for name, value in table.items()}


def _refuse_unknown(names: Iterable[str], known: Mapping[str, Any], where: str) -> None:
    for name in names:
        if name in known:
            continue
        if name in Settings.model_fields:
            raise SettingsError(f"the setting {name} applies only to a server")
        close = difflib.get_close_matches(name, list(known), n=1)
        hint = f"; did you mean {close[0]}?" if close else ""
        raise SettingsError(f"unknown setting {name!r}{where}{hint}")


def _validate(kind: type[Kind], values: Sourced) -> Kind:
    def invalid(name: str, why: str, *within: object) -> SettingsError:
        value, where = values[name]
        shown = "" if name in ("api_key", "admin_key", "models") else f" {value!r}"
        if name == "keys":
            shown = "".join(f".{step}" for step in within)
        return SettingsError(f"invalid {name}{shown}{where}: {why[0].lower()}{why[1:]}")

    plain = {name: value for name, (value, _) in values.items()}
    for name, value in plain.items():
        # pydantic would take a bool for 0 or 1
        if isinstance(value, bool) and kind.model_fields[name].annotation is not bool:
            raise invalid(name, "It is not a true-or-false setting")
    for name in ("model", "draft_model"):
        if isinstance(plain.get(name), os.PathLike):
            plain[name] = os.fspath(plain[name])
    try:
        settings = kind(**plain)
    except ValidationError as error:
        first = error.errors()[0]
        name, *within = map(str, first["loc"])
        raise invalid(str(name), first["msg"].removeprefix("Value error, "), *within) from None
    if conflict := settings.conflict():
        raise SettingsError(conflict)
    if isinstance(settings, Settings):
        _validate_models(settings)
    return settings


def _validate_models(settings: Settings) -> None:
    for alias in settings.models:
        try:
            _validate(Settings, {name: (v, "") for name, v in settings.values_for(alias).items()})
        except SettingsError as error:
            raise SettingsError(f"for the model {alias}: {error}") from None
    if conflict := settings.conflict_among_models():
        raise SettingsError(conflict)
