"""Every setting, with its range and its default."""

import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import pydantic
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

from minivllm.settings.adapters import Adapters
from minivllm.settings.keys import Keys
from minivllm.settings.models import NOT_INHERITED, Models
from minivllm.settings.values import (
    ANY_CASE,
    HostName,
    Key,
    KeyList,
    Origin,
    RayAddress,
    UserPath,
    split_names,
)
from minivllm.utils.host import url

MAX_WORKERS = 64
# The settings that a running server can change.
LIVE_SETTINGS = (
    "max_batch_size",
    "max_batch_tokens",
    "batch_window_ms",
    "routing",
    "queue_high",
    "queue_low",
    "queue_timeout_s",
    "queue_aging_s",
    "min_free_memory_mb",
    "min_acceptance",
)

Precision = Literal["auto", "fp32", "bf16", "fp16", "int8", "int4"]


def _default_state_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "minivllm"


class EngineSettings(BaseModel):
    """The settings that apply with or without a server."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, str_strip_whitespace=True)

    model: str = Field(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        min_length=1,
        description="A hub name, or the path or HTTP(S) URL of a model folder or a GGUF file. "
        "`owner/repo:Q4_K_M` picks a GGUF file on the hub.",
    )
    revision: str | None = Field(
        None, description="A hub model's branch, tag or commit. Unset: `main`."
    )
    chat_template: UserPath | None = Field(
        None, description="A Jinja file to use in place of the model's chat template."
    )
    allowed_media_domains: Annotated[tuple[HostName, ...], BeforeValidator(split_names)] = Field(
        (),
        description="Hosts from which a request's image URLs are fetched, or `*`. A list in TOML, "
        "else with commas. Unset: only data URLs work.",
    )
    pooling: Annotated[Literal["auto", "mean", "last", "cls", "rank"], ANY_CASE] = Field(
        "auto",
        description="Which hidden states make an embedding. `auto` follows the model's files, and "
        "is `mean` if they are silent. `rank` makes a decoder a reranker that answers yes or no, "
        "as Qwen3's does.",
    )
    device: Annotated[Literal["auto", "cpu", "cuda"], ANY_CASE] = Field(
        "auto", description="`auto` is CUDA if there is a GPU, else the CPU."
    )
    backend: Annotated[Literal["auto", "reference"], ANY_CASE] = Field(
        "auto",
        description="`auto` is the fastest kernels for the device; `reference` is plain torch, "
        "which is slow and not batch-invariant.",
    )
    precision: Annotated[Precision, ANY_CASE] = Field(
        "auto", description="The width of the weights. `auto` keeps the checkpoint's."
    )
    dtype: Annotated[Literal["auto", "fp32", "bf16", "fp16"], ANY_CASE] = Field(
        "auto",
        description="As in vLLM: the `precision` for a checkpoint of floats. A quantized one keeps "
        "its codes, with a log line.",
    )
    arithmetic: Annotated[Literal["auto", "float32", "int16"], ANY_CASE] = Field(
        "auto",
        description="How the CPU multiplies by weights. `auto` is `int16` for 16-bit weights where "
        "that is faster, else `float32`. Quantized weights use 8 bits, and allow no other value.",
    )
    kv_dtype: Annotated[Literal["auto", "fp32", "fp16", "bf16", "int8"], ANY_CASE] = Field(
        "auto",
        description="How keys and values are stored. `auto` is 16 bits, unless the precision is "
        "`fp32`. On a GPU `auto` is the activations' dtype.",
    )
    speculation: Annotated[Literal["auto", "off", "ngram", "draft", "self"], ANY_CASE] = Field(
        "auto",
        description="Guess tokens ahead: `ngram` from the text so far, `draft` with `draft_model`, "
        "`self` with a 4-bit copy of the weights. `auto` is `draft` if one is named, else `ngram`, "
        "but `off` on a GPU and wherever it could change a token.",
    )
    draft_model: str | None = Field(
        None,
        min_length=1,
        description="For `speculation = auto` or `draft`: a small model with the same vocabulary, "
        "named as `model` is.",
    )
    min_acceptance: float = Field(
        0.5,
        ge=0,
        le=1,
        description="Speculation pauses where a smaller share of its guesses is right. 0 never "
        "pauses.",
    )
    threads: int | None = Field(
        None,
        ge=1,
        le=1024,
        description="Of each worker, for the `cpu` and `reference` backends. Unset: its share of "
        "the physical cores, within the affinity mask and the cgroup's quota, but at most one "
        "socket's and 64.",
    )
    deterministic: bool = Field(
        False,
        description="Make a GPU's results independent of the batch, as the CPU's always are.",
    )
    self_check: bool = Field(
        True,
        description="Compare a GPU's kernels with plain torch at a model's first start there, and "
        "replace those that fail.",
    )
    max_batch_size: int | None = Field(
        None,
        ge=1,
        le=4096,
        description="Sequences that a worker runs at once; no more than `max_batch_tokens` ever "
        "do. Unset: 32 on the CPU, 64 on a GPU, 256 on one of 30 GB or more.",
    )
    max_batch_tokens: int | None = Field(
        None,
        ge=1,
        le=2**17,
        description="Tokens computed in one step. Lower it for steadier streams while prompts "
        "arrive. Unset: 128 on the CPU, 1024 on a GPU, 4096 on one of 30 GB or more.",
    )
    max_model_len: int | None = Field(
        None,
        ge=2,
        description="Prompt plus output tokens. Unset: the model's, lowered with a warning to fit"
        " the KV pool.",
    )
    max_output_tokens: int | None = Field(
        None, ge=1, description="The highest `max_tokens` that a request may have."
    )
    kv_cache_fraction: float = Field(
        0.8,
        gt=0,
        le=1,
        description="The KV pools' share of the available memory (within the cgroup's limit), up "
        "to a full batch of full contexts. On the CPU it is taken only as it is used.",
    )
    kv_cache_tokens: int | None = Field(
        None,
        ge=1,
        description="An exact size for each worker's KV pool instead, rounded up to blocks of 32. "
        "Windows and recurrent layers take only what a full batch and its checkpoints need.",
    )
    prefix_cache_mb: int | None = Field(
        None,
        ge=0,
        description="KV and recurrent state that finished requests may keep, in each worker. "
        "Unset: 2048 on the CPU, the whole pool on a GPU.",
    )
    disk_cache_mb: int = Field(
        0,
        ge=0,
        le=10**9,
        description="Room in `state_dir` for the prefix cache, so that it outlives the process. "
        "The files hold users' prompts. 0 writes none.",
    )
    state_dir: UserPath = Field(
        default_factory=_default_state_dir,
        description="Compiled kernels, packed weights, prepared tokenizers, URL downloads and "
        "snapshots: see `minivllm list` and `prune`. Unset: `minivllm` in the user's cache folder.",
    )
    log_level: Annotated[Literal["debug", "info", "warning", "error"], ANY_CASE] = Field(
        "info",
        description="`info` logs each request and one batch a second; `debug` logs every batch.",
    )
    log_format: Annotated[Literal["text", "json"], ANY_CASE] = Field(
        "text", description="`json` writes one object a line."
    )

    def conflict(self) -> str | None:
        """Return why settings that are each valid cannot stand together, or None."""
        if self.speculation == "draft" and not self.draft_model:
            return "speculation = draft needs a draft_model"
        if self.draft_model and self.speculation not in ("auto", "draft"):
            return f"draft_model needs speculation = draft or auto, and that is {self.speculation}"
        if self.speculation == "self" and self.precision == "int4":
            return "speculation = self drafts at 4 bits, so it gains nothing with precision = int4"
        if "auto" not in (self.dtype, self.precision):
            return "dtype and precision both give the weights' width; set only one"
        if self.precision in ("int8", "int4") and self.arithmetic != "auto":
            return f"precision = {self.precision} has its own arithmetic; leave that at auto"
        return None


class NamedSettings(EngineSettings):
    """The settings for answering requests that may name a model."""

    served_model_name: str | None = Field(
        None,
        description="The model's name in the API, and for `minivllm batch`. Unset: the value of "
        "`model`.",
    )
    adapters: Adapters = Field(
        default_factory=dict,
        description="LoRA adapters in PEFT folders, as `NAME=PATH` with commas. A request picks "
        "one as its `model`.",
    )

    def conflict(self) -> str | None:
        if same := {*map(str.lower, self.adapters)} & {*map(str.lower, self.names_of(self.model))}:
            return f"{same.pop()} is the name of the model, and of an adapter"
        return super().conflict()

    def names_of(self, model: str) -> list[str]:
        """Return the names that a request may give for `model`. Replies use the first."""
        return [self.served_model_name or model, model]


Routing = Literal["cache-aware", "round-robin", "least-loaded", "memory-aware"]


class Settings(NamedSettings):
    host: str = Field("127.0.0.1", min_length=1, description="The address to listen on.")
    port: int = Field(
        3000, ge=1, le=65535, description="The HTTP port. honcho's own `PORT` variable is not read."
    )
    grpc_port: int | None = Field(
        None, ge=1, le=65535, description="The gRPC port. Unset: no gRPC."
    )
    api_key: KeyList | None = Field(
        None,
        repr=False,
        description="What clients must send as a bearer token. For several, repeat the flag, or "
        "give a list in TOML or JSON. Unset: no check.",
    )
    keys: Keys = Field(
        default_factory=dict,
        repr=False,
        description="Named keys, each with its limits: `[keys.NAME]` tables in TOML, else JSON.",
    )
    tls_cert: UserPath | None = Field(
        None, description="A PEM file with the certificate and its chain. It turns TLS on."
    )
    tls_key: UserPath | None = Field(
        None, description="A PEM file with the private key. Unset: it is in `tls_cert`."
    )
    admin_key: Key | None = Field(
        None,
        repr=False,
        description="The key for live changes. Unset: one is made at the start, in the run folder.",
    )
    cors_origins: Annotated[tuple[Origin, ...], BeforeValidator(split_names)] = Field(
        (),
        description="Origins whose web pages may call the server, or `*`. A list in TOML, else "
        "with commas.",
    )
    allowed_hosts: Annotated[tuple[HostName, ...], BeforeValidator(split_names)] = Field(
        (),
        description="Names that the server answers to besides localhost, or `*`. A list in TOML, "
        "else with commas.",
    )
    max_connections: int = Field(
        16_384,
        ge=16,
        le=10**6,
        description="Over HTTP and gRPC together, lowered to fit the limit on open files. At the "
        "limit, idle ones give way.",
    )
    request_memory_mb: int = Field(
        256,
        ge=1,
        le=10**9,
        description="Room for the bodies of open requests. When it is full, unfinished uploads "
        "give way, and then large requests get 503.",
    )
    model_aliases: Annotated[tuple[str, ...], BeforeValidator(split_names)] = Field(
        (),
        description="More names that a request may give for the model, where `*` stands for any "
        "text. A list in TOML, else with commas.",
    )
    models: Models = Field(
        default_factory=dict,
        description="More models, loaded when a request names them: `MODEL` or `NAME=MODEL` with "
        "commas, or `[models.NAME]` tables with their own settings.",
    )
    keep_alive_s: float | None = Field(
        None,
        ge=0,
        description="One of `models` is unloaded after this long with no request. Unset: only "
        "when its room is needed.",
    )
    workers: int = Field(1, ge=1, le=MAX_WORKERS, description="Processes that run the model.")
    launcher: Annotated[Literal["local", "ray"], ANY_CASE] = Field(
        "local", description="Where workers run: on this machine, or on a Ray cluster."
    )
    ray_address: Annotated[RayAddress, ANY_CASE] | None = Field(
        None,
        description="The cluster's head as `host:port`, `auto` for the one that this machine is "
        "in, or `local` to start a private one. Unset: `local`.",
    )
    routing: Annotated[Routing, ANY_CASE] = Field(
        "cache-aware", description="How a request's worker is chosen."
    )
    queue_high: int = Field(
        1000, ge=1, le=10**9, description="With this many choices unstarted, requests get 503."
    )
    queue_low: int | None = Field(
        None,
        ge=0,
        le=10**9,
        description="Under this many, the 503s end. Unset: half of queue_high.",
    )
    queue_timeout_s: float = Field(
        30,
        gt=0,
        description="A request that has not started by then gets 408. Unset: the time counts only "
        "while the workers make no progress.",
    )
    queue_aging_s: float = Field(
        10,
        gt=0,
        description="After waiting this long, a request gains on those of higher priority.",
    )
    min_free_memory_mb: int | None = Field(
        None,
        ge=0,
        le=10**9,
        description="With less available, CPU workers shrink their batches and give cache back. "
        "Unset: 256, or a tenth of what was available at the start if that is less.",
    )
    load_timeout_s: float = Field(
        600,
        gt=0,
        description="How long a worker may take to load, or over a live change, before it is "
        "killed. Downloads count only on other Ray nodes.",
    )
    batch_window_ms: float = Field(
        50,
        ge=0,
        le=60_000,
        description="The longest that an idle worker waits for prompts still being tokenized. A "
        "lone request, a full batch and a high priority never wait.",
    )
    drain_timeout_s: float = Field(
        30, ge=0, description="How long open requests may take to finish after Ctrl-C or SIGTERM."
    )

    @pydantic.field_validator("queue_low")
    @classmethod
    def _under_queue_high(cls, low: int | None, info: ValidationInfo) -> int | None:
        if low is not None and low > (high := info.data.get("queue_high", low)):
            raise ValueError(f"It must not be above queue_high, which is {high}")
        return low

    def conflict(self) -> str | None:
        if self.ray_address and self.launcher != "ray":
            return f"ray_address needs launcher = ray, and that is {self.launcher}"
        if self.tls_key and not self.tls_cert:
            return "tls_key needs a tls_cert"
        if self.models and self.launcher == "ray":
            return "models cannot be used with launcher = ray; start a server for each"
        return super().conflict()

    def conflict_among_models(self) -> str | None:
        """Like `conflict`, for once each of `models` is known to be valid by itself."""
        adapters = [name for alias in ("", *self.models) for name in self.of_model(alias).adapters]
        names = Counter(map(str.lower, (self.names_of(self.model)[0], *self.models, *adapters)))
        if (commonest := names.most_common(1)[0])[1] > 1:
            return f"{commonest[0]} is the name of two models or adapters"
        return self.conflict_in(self.keys, names)

    def conflict_in(self, keys: Keys, models: Iterable[str]) -> str | None:
        """Return why these named keys cannot be this server's, which also has these `models`."""
        known = {name.lower() for name in (*self.names_of(self.model), *models)}
        for name, each in keys.items():
            if each.key in (*(self.api_key or ()), self.admin_key):
                return f"the key {name} is the same as api_key or admin_key"
            if unknown := [model for model in each.models or () if model not in known]:
                return f"the key {name} has the model {unknown[0]!r}, which is not one of ours"
        return None

    def of_model(self, alias: str) -> "Settings":
        """Return the settings for one of `models`, or these for the main model's alias, ""."""
        return Settings(**self.values_for(alias)) if alias else self

    def values_for(self, alias: str) -> dict[str, Any]:
        own = {*NOT_INHERITED, "models", "keys", "served_model_name", "model_aliases"}
        return self.model_dump(exclude_unset=True, exclude=own) | self.models[alias]

    @property
    def url(self) -> str:
        return url(self.host, self.port, tls=bool(self.tls_cert))

    @property
    def client_key(self) -> str | None:
        """The key that our own commands send."""
        return self.api_key[0] if self.api_key else None

    @property
    def one_machine(self) -> bool:
        return self.ray_address in (None, "local")

    @property
    def reopening_depth(self) -> int:
        return self.queue_high // 2 if self.queue_low is None else self.queue_low


def choices_of(name: str) -> tuple[str, ...]:
    """Return the words that a setting may be, or () if it is not such a choice."""
    kind = Settings.model_fields[name].annotation
    return get_args(kind) if get_origin(kind) is Literal else ()
