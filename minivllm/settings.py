"""Every setting, and where its value comes from: flag, then environment, then TOML file."""

import difflib
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from minivllm.errors import SettingsError

PREFIX = "MINIVLLM_"
CONFIG_VERSION = 1

_ANY_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


def _matching(pattern: str, description: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"It must be {description}")
        return value

    return AfterValidator(check)


def _default_state_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "minivllm"


class EngineSettings(BaseModel):
    """The settings that apply with or without a server."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, str_strip_whitespace=True)

    model: str = Field(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        min_length=1,
        description="A hub name, the HTTP(S) URL of a model folder, or a local folder.",
    )
    revision: str | None = Field(None, description="A hub model's branch, tag or commit.")
    device: Annotated[Literal["auto", "cpu", "cuda"], _ANY_CASE] = Field(
        "auto", description="`auto` is CUDA if there is a GPU, else the CPU."
    )
    backend: Annotated[Literal["auto", "reference"], _ANY_CASE] = Field(
        "auto",
        description="`auto` is the fastest kernels for the device; `reference` is plain torch.",
    )
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16"], _ANY_CASE] = Field(
        "auto", description="The width of the weights. `auto` keeps the checkpoint's."
    )
    arithmetic: Annotated[Literal["float32", "int16"], _ANY_CASE] = Field(
        "float32",
        description="How the CPU multiplies by weights. `int16` is faster and less exact.",
    )
    threads: int | None = Field(
        None, ge=1, le=1024, description="CPU threads. Unset: the cores that the process may use."
    )
    deterministic: bool = Field(
        False,
        description="Make a GPU's results independent of the batch, as the CPU's always are.",
    )
    max_batch_size: int | None = Field(
        None,
        ge=1,
        le=4096,
        description="Sequences that run at once. Unset: 32 on the CPU, 64 or 256 on a GPU.",
    )
    max_batch_tokens: int | None = Field(
        None,
        ge=1,
        le=2**17,
        description="Tokens computed in one step. Unset: 256 on the CPU, 1024 or 4096 on a GPU.",
    )
    max_model_len: int | None = Field(
        None,
        ge=2,
        description="Prompt plus output tokens. Unset: the model's, lowered to fit the KV pool.",
    )
    max_output_tokens: int | None = Field(
        None, ge=1, description="The highest `max_tokens` that a request may have."
    )
    kv_cache_fraction: float = Field(
        0.8,
        gt=0,
        le=1,
        description="The most that the KV pool may take of the available memory.",
    )
    kv_cache_tokens: int | None = Field(
        None, ge=1, description="An exact size for the KV pool, rounded up to whole blocks."
    )
    prefix_cache_mb: int | None = Field(
        None,
        ge=0,
        description="KV that finished requests may keep. Unset: 2048 on the CPU, all on a GPU.",
    )
    state_dir: Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())] = Field(
        default_factory=_default_state_dir,
        description="Compiled kernels, prepared tokenizers and URL downloads. "
        "Unset: `minivllm` in the user's cache folder.",
    )
    log_level: Annotated[Literal["debug", "info", "warning", "error"], _ANY_CASE] = Field(
        "info", description="`debug` logs every batch; `info` logs one a second."
    )
    log_format: Annotated[Literal["text", "json"], _ANY_CASE] = Field(
        "text", description="`json` writes one object a line."
    )


class NamedSettings(EngineSettings):
    """For answering requests that may name a model."""

    served_model_name: str | None = Field(
        None, description="The model's name in the API. Unset: the value of `model`."
    )

    @property
    def names(self) -> list[str]:
        return [self.served_model_name or self.model, self.model]


def _names(value: Any) -> Any:
    """A flag or a variable separates them with commas."""
    listed = value.split(",") if isinstance(value, str) else value
    if not (isinstance(listed, list | tuple) and all(isinstance(name, str) for name in listed)):
        return value
    return tuple(name.strip().lower().rstrip("/") for name in listed if name.strip())


Origin = Annotated[
    str, _matching(r"\*|null|[a-z][a-z0-9+.-]*://[^/*\s]+", "like https://app.example")
]
HostName = Annotated[str, _matching(r"\*|[\w.-]+", "a name with no scheme or port")]
Key = Annotated[str, _matching(r"[!-~]+", "printable ASCII with no spaces")]


class Settings(NamedSettings):
    host: str = Field("127.0.0.1", min_length=1, description="The address to listen on.")
    port: int = Field(3000, ge=1, le=65535, description="The HTTP port.")
    grpc_port: int | None = Field(
        None, ge=1, le=65535, description="The gRPC port. Unset: no gRPC."
    )
    api_key: Key | None = Field(
        None, repr=False, description="What clients must send as a bearer token. Unset: no check."
    )
    cors_origins: Annotated[tuple[Origin, ...], BeforeValidator(_names)] = Field(
        (), description="Origins whose web pages may call the server, with commas; * is any."
    )
    allowed_hosts: Annotated[tuple[HostName, ...], BeforeValidator(_names)] = Field(
        (), description="Names that the server answers to besides localhost, with commas."
    )
    batch_window_ms: float = Field(
        50,
        ge=0,
        le=60_000,
        description="The longest that an idle worker waits for prompts still being tokenized.",
    )
    drain_timeout_s: float = Field(
        30, ge=0, description="How long running requests may take to finish after SIGTERM."
    )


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


def as_environment(settings: EngineSettings) -> dict[str, str]:
    """The variables that give a child process these same settings."""
    chosen = settings.model_dump(exclude_none=True, exclude_unset=True)
    texts = {n: ",".join(v) if isinstance(v, tuple) else str(v) for n, v in chosen.items()}
    return {PREFIX + name.upper(): text for name, text in (texts | {"config": ""}).items()}


def unknown_variables(environ: Mapping[str, str] = os.environ) -> list[str]:
    """Likely typos. They are not errors, as Kubernetes makes such names for a service."""
    known = {PREFIX + name.upper() for name in (*Settings.model_fields, "config")}
    return sorted(name for name in environ if name.startswith(PREFIX) and name not in known)


def _from_file(path: Path) -> Sourced:
    try:
        data = path.read_bytes()
        encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        table = tomllib.loads(data.decode(encoding))
    except OSError as error:
        raise SettingsError(f"cannot read the config file {path}: {error.strerror}") from error
    except ValueError as error:
        raise SettingsError(f"{path} is not valid TOML: {error}") from error
    table = {name.lower().replace("-", "_"): value for name, value in table.items()}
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
    def invalid(name: str, why: str) -> SettingsError:
        value, where = values[name]
        shown = "" if name.endswith("_key") else f" {value!r}"
        return SettingsError(f"invalid {name}{shown}{where}: {why[0].lower()}{why[1:]}")

    plain = {name: value for name, (value, _) in values.items()}
    for name, value in plain.items():
        # pydantic would take it for 0 or 1
        if isinstance(value, bool) and kind.model_fields[name].annotation is not bool:
            raise invalid(name, "It is not a true-or-false setting")
    if isinstance(plain.get("model"), os.PathLike):
        plain["model"] = os.fspath(plain["model"])
    try:
        return kind(**plain)
    except ValidationError as error:
        first = error.errors()[0]
        raise invalid(str(first["loc"][0]), first["msg"].removeprefix("Value error, ")) from None
