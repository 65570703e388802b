"""How a checkpoint's sentence-transformers files say that its embeddings or scores are made."""

import contextlib
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from minivllm.loader.files import Files, fetch_present
from minivllm.loader.formats.safetensors_files import WEIGHTS
from minivllm.loader.sources import Source
from minivllm.wire.messages.pooling import HeadActivation, HeadLayer, PoolerConfig

MODULES, POOLING = "modules.json", "1_Pooling"
TRANSFORMER, MODEL = "sentence_bert_config.json", "config_sentence_transformers.json"
FOLDER_NAME = re.compile(r"\w[\w.-]*")
# Older files have a switch for each mode. Their vectors are joined in this order.
SWITCHES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
TORCH_ACTIVATIONS: dict[str, HeadActivation] = {
    "Identity": "identity",
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
    "Sigmoid": "sigmoid",
}
UNREADABLE = (ValueError, TypeError, LookupError, AttributeError, RecursionError)


@dataclass
class Pipeline:
    """What the files say. With no files, a model gives the unit mean of its hidden states."""

    modes: list[str] = field(default_factory=lambda: ["mean"])  # none, if we lack the one named
    config: PoolerConfig = field(default_factory=PoolerConfig)
    fault: str = ""  # why they cannot be followed
    lower_case: bool = False
    scores: bool = False  # the last layer gives a cross-encoder's logits, and no embedding
    answers: list[int] = field(default_factory=list)  # a decoder's ids for "yes" and perhaps "no"
    score_activation: str | None = None  # a class of torch
    template_variables: dict[str, Any] | None = None  # if pairs go through the chat template


def fetch_pooling_files(source: Source) -> Files:
    """Fetch the small files: those with fixed names, and the config of each module."""
    files = fetch_present(source, (MODULES, TRANSFORMER, MODEL))
    folders = [POOLING]
    with contextlib.suppress(*UNREADABLE):  # `read_pipeline` reports it
        folders += [module["path"] for module in json.loads(files[MODULES].read_bytes())]
    usable = (name for name in folders if isinstance(name, str) and FOLDER_NAME.fullmatch(name))
    return files | fetch_present(source, [f"{name}/config.json" for name in dict.fromkeys(usable)])


def is_pooling_file(name: str) -> bool:
    return name in (MODULES, TRANSFORMER, MODEL) or name.endswith("/config.json")


def read_pipeline(folder: Path) -> Pipeline:
    """Files that we cannot follow are no error here, since a decoder can still generate."""
    pipeline = Pipeline()
    try:
        _read_transformer(_read(folder / TRANSFORMER, {}), pipeline)
        _read_model(_read(folder / MODEL, {}), pipeline)
        pooling = _read_modules(folder, pipeline)
        pipeline.config.include_prompt = pooling.get("include_prompt", True)
        pipeline.config = msgspec.convert(msgspec.to_builtins(pipeline.config), PoolerConfig)
    except UNREADABLE as error:
        return Pipeline(fault=_fault(error))
    try:
        pipeline.modes = _modes(pooling)
    except UNREADABLE as error:  # the setting `pooling` can mend this one
        pipeline.modes, pipeline.fault = [], _fault(error)
    return pipeline


def torch_activation(path: str) -> HeadActivation:
    if (name := path.rpartition(".")[2]) not in TORCH_ACTIVATIONS:
        raise ValueError(f"the activation {name} is not supported")
    return TORCH_ACTIVATIONS[name]


def _fault(error: Exception) -> str:
    cause = f"they lack the key {error}" if isinstance(error, KeyError) else error
    return f"its sentence-transformers files cannot be followed: {cause}"


def _read(path: Path, default: Any) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else default


def _read_transformer(config: dict[str, Any], pipeline: Pipeline) -> None:
    if (length := config.get("max_seq_length")) is not None and length < 1:
        raise ValueError(f"max_seq_length is {length}")
    pipeline.config.default_length = length
    pipeline.lower_case = bool(config.get("do_lower_case"))
    if "message" in config.get("modality_config", ()):
        given = config.get("processing_kwargs") or {}
        pipeline.template_variables = dict(given.get("chat_template") or {})


def _read_model(config: dict[str, Any], pipeline: Pipeline) -> None:
    prompts = {name: text or "" for name, text in (config.get("prompts") or {}).items()}
    pipeline.config.prompts = prompts
    pipeline.config.default_prompt = prompts.get(config.get("default_prompt_name"), "")
    pipeline.score_activation = config.get("activation_fn")


def _read_modules(folder: Path, pipeline: Pipeline) -> dict[str, Any]:
    """Fill in the layers that follow pooling, and return the pooling's own config."""
    pooling: dict[str, Any] = _read(folder / POOLING / "config.json", {})
    if (modules := _read(folder / MODULES, None)) is None:
        return pooling
    layers = pipeline.config.layers
    for module in modules:
        kind, path = module["type"].rpartition(".")[2], module["path"]
        if kind == "Pooling":
            pooling = _module_config(kind, folder, path)
        elif kind == "Dense":
            config = _module_config(kind, folder, path)
            layers.append(_dense(config, f"{path}/{WEIGHTS}"))
            pipeline.scores = config.get("module_output_name") == "scores"
        elif kind == "LayerNorm":
            _module_config(kind, folder, path)
            layers.append(HeadLayer("layer_norm", "norm", bias=True, file=f"{path}/{WEIGHTS}"))
        elif kind == "Normalize":
            layers.append(HeadLayer("normalize"))
        elif kind == "LogitScore":
            config = _module_config(kind, folder, path)
            ids = (config["true_token_id"], config.get("false_token_id"))
            pipeline.answers = [int(token) for token in ids if token is not None]
        elif kind not in ("Transformer", "Dropout"):
            raise ValueError(f"a {kind} module is not supported")
    pipeline.config.normalize = bool(layers) and layers[-1].kind == "normalize"
    if pipeline.config.normalize:  # it comes after `dimensions` has cut the vector
        layers.pop()
    return pooling


def _module_config(kind: str, folder: Path, path: str) -> dict[str, Any]:
    if not FOLDER_NAME.fullmatch(path) or not (file := folder / path / "config.json").exists():
        raise ValueError(f"a {kind} module has no {path}/config.json")
    return dict(json.loads(file.read_bytes()))


def _dense(config: dict[str, Any], file: str) -> HeadLayer:
    if config.get("use_residual"):
        raise ValueError("a Dense module with a residual is not supported")
    if config.get("module_input_name", "sentence_embedding") != "sentence_embedding":
        raise ValueError("a Dense module for each token is not supported")
    activation = torch_activation(config.get("activation_function", "Tanh"))
    bias = config.get("bias", True)
    return HeadLayer("linear", "linear", config["out_features"], bias, activation, file=file)


def _modes(config: dict[str, Any]) -> list[str]:
    named = config.get("pooling_mode") or [m for m, key in SWITCHES.items() if config.get(key)]
    modes = [named] if isinstance(named, str) else list(named) or ["mean"]
    if unknown := [mode for mode in modes if mode not in SWITCHES]:
        raise ValueError(f"the pooling mode {unknown[0]!r} is not supported")
    return modes
