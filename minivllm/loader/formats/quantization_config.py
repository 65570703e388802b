"""Read how a safetensors checkpoint is quantized, or refuse it by name, without importing torch."""

from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

import msgspec

from minivllm.errors import ModelError
from minivllm.loader.files import read_json
from minivllm.loader.sources import Source
from minivllm.wire.messages import Quantization

GROUP = 32  # inputs; the kernels take a scale for each whole number of these
PACKED = "pack-quantized"
UNPACKED = ("int-quantized", "float-quantized", "naive-quantized")
# For checkpoints whose config.json is silent: each file, and the method that it implies.
SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq"}

Config = dict[str, Any]


class Unreadable(Exception):
    """Its text completes "the model is quantized with ..."."""


def read_quantization(
    source: Source, model: str, config_file: Path, decoder: Config
) -> Quantization | None:
    """`decoder` is the manifest's. None means that all weights are floats."""
    try:
        found = _find(source, read_json(config_file))
        scheme = _scheme(found) if found else None
        if scheme and scheme.method == "mxfp4" and decoder["architecture"] != "gpt_oss":
            raise Unreadable("mxfp4 outside gpt-oss's experts")
    except Unreadable as error:
        raise ModelError(
            f"{model} is quantized with {error}, which is not supported. Use an AWQ, GPTQ, "
            "compressed-tensors or FP8 checkpoint, or the original with precision = int8 or int4"
        ) from None
    except (AttributeError, KeyError, TypeError, ValueError, msgspec.ValidationError) as error:
        raise ModelError(f"the quantization config of {model} is not usable: {error!r}") from None
    if scheme and "config" in decoder:
        raise ModelError(
            f"{model} is quantized with {scheme.method}, but {decoder['architecture']} runs on "
            f"transformers' layers, as {decoder['reason']}, and they take only floats"
        )
    return scheme


def _find(source: Source, config: Config) -> Config | None:
    for holder in (config, config.get("text_config") or {}):
        if found := holder.get("quantization_config") or holder.get("compression_config"):
            return msgspec.convert(found, Config)
    for name, method in SIDE_FILES.items():
        try:
            path = source.fetch(name)
        except ModelError:  # a cached model must start offline; stray codes are refused on loading
            return None
        if path:
            found = read_json(path)
            return {"quant_method": method, **found.get("quantization", found)}
    return None


def _scheme(config: Config) -> Quantization | None:
    method = str(config.get("quant_method") or "a method that config.json does not name").lower()
    if method not in METHODS:
        raise Unreadable(method)
    return METHODS[method](config)


def _awq(config: Config) -> Quantization:
    packing = "llm-awq" if config.get("backend") == "llm-awq" else _packing(config, "gemm")
    _require("AWQ's {} packing", packing, ["gemm"])
    return _by_groups("awq", config, widths=[4])


def _gptq(config: Config) -> Quantization:
    packing = "marlin" if config.get("is_marlin_format") else _packing(config, "gptq")
    _require("GPTQ's {} packing", packing, ["gptq", "gptq_v2"])
    return _by_groups(packing, config, widths=[4, 8])


def _packing(config: Config, default: str) -> str:
    names = ("version", "checkpoint_format", "format")
    return str(next(filter(None, map(config.get, names)), default)).lower()


def _by_groups(method: str, config: Config, widths: list[int]) -> Quantization:
    """GPTQModel's `dynamic` gives some modules other bits or another group size."""
    _require("codes packed in {}", config.get("pack_dtype", "int32"), ["int32"])
    for extra in ("rotation", "adapter"):
        if config.get(extra) or (config.get("meta") or {}).get(extra):
            raise Unreadable(f"{method} and its {extra}")
    blocks = []
    for override in (None, *(config.get("dynamic") or {}).values()):
        rule = {"bits": 4, "group_size": 128} | config | (override or {})
        _require(f"{{}}-bit {method}", rule["bits"], widths)
        blocks.append(_block(1, rule["group_size"]))
    return Quantization(method, config.get("bits", 4), blocks)


def _compressed_tensors(config: Config) -> Quantization | None:
    sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
    _require("sparsity ({})", sparsity, ["dense"])
    if config.get("transform_config"):
        raise Unreadable("transforms (transform_config)")
    groups = [group for group in (config.get("config_groups") or {}).values() if group["weights"]]
    blocks = [_weight_block(g["weights"], g.get("format") or config["format"]) for g in groups]
    bits = min((group["weights"]["num_bits"] for group in groups), default=0)
    return Quantization("compressed-tensors", bits, blocks) if groups else None


def _weight_block(weights: Config, packing: str) -> tuple[int, int]:
    _require("the {} format of compressed-tensors", packing, [PACKED, *UNPACKED])
    kind = f"{weights.get('type', 'int')}{weights['num_bits']}"
    _require("{} weights", kind, ["int4", "int8", "float8"])
    if kind == "float8" and not weights.get("symmetric", True):
        raise Unreadable("float8 weights that have zero points")
    strategy = weights.get("strategy")
    _require("scales by {}", strategy, [None, "tensor", "channel", "group", "block"])
    return _block(*weights.get("block_structure") or (1, weights.get("group_size") or -1))


def _fp8(config: Config) -> Quantization:
    _require("FP8 in the {} format", config.get("fmt", "e4m3"), ["e4m3"])
    return Quantization("fp8", 8, [_block(*config.get("weight_block_size") or (1, -1))])


def _modelopt(config: Config) -> Quantization | None:
    algorithm = config["quant_algo"]  # None if only the KV cache is quantized
    _require("Model Optimizer's {}", algorithm, ["FP8", None])
    return _fp8({}) if algorithm else None


def _block(outputs: int, inputs: int) -> tuple[int, int]:
    if inputs != -1 and (inputs <= 0 or inputs % GROUP):
        raise Unreadable(f"groups of {inputs} inputs, no multiple of {GROUP}")
    if outputs <= 0:
        raise Unreadable(f"blocks of {outputs} outputs")
    return msgspec.convert((outputs, inputs), tuple[int, int])


def _require(what: str, value: object, allowed: Container[object]) -> None:
    if value not in allowed:
        raise Unreadable(what.format(value))


METHODS: dict[str, Callable[[Config], Quantization | None]] = {
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "modelopt": _modelopt,
    "mxfp4": lambda config: Quantization("mxfp4", 4, [(1, GROUP)]),
}
