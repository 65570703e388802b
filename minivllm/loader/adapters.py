"""Read a PEFT folder as low-rank updates of a model's linear layers, or say why it does not fit."""

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from minivllm.errors import ModelError, RequestError
from minivllm.kernels.ops import MAX_RANK, LowRank
from minivllm.layers.weights import LinearModules
from minivllm.loader.formats.safetensors import usual_name
from minivllm.wire.messages import Adapter

TENSOR_NAME = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
# Options under which an adapter is more than `base + B @ A`. PEFT's variants are named use_*.
UNSUPPORTED = re.compile(
    "use_(?!rslora).*|modules_to_save|lora_bias|trainable_token_indices|target_parameters"
    "|layer_replication|alora_invocation_tokens|(arrow|kasa|monteclora)_config"
)
# Other values of init_lora_weights, such as PiSSA, change the base's weights too.
PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


class LoraConfig(msgspec.Struct):
    """`fan_in_fan_out` needs no field: A and B have the same shapes however the base is stored."""

    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, int] = {}
    alpha_pattern: dict[str, float] = {}
    target_modules: list[str] | str = "all-linear"
    exclude_modules: list[str] | str = []
    layers_to_transform: list[int] | int = []

    def targets(self, module: str) -> bool:
        """PEFT leaves out the tensors of any other module."""
        if _is_named(module, self.exclude_modules):
            return False
        if self.target_modules == "all-linear":
            return True
        wanted = self.layers_to_transform
        layers = [wanted] if isinstance(wanted, int) else wanted
        index = re.search(r"\.(\d+)\.", module)
        in_layers = not layers or bool(index and int(index[1]) in layers)
        return _is_named(module, self.target_modules) and (
            in_layers or module in self.target_modules
        )

    def rank(self, module: str) -> int:
        return int(_by_pattern(self.rank_pattern, module, self.r))

    def scaling(self, module: str) -> float:
        alpha, rank = _by_pattern(self.alpha_pattern, module, self.lora_alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def refusal(adapter: Adapter, cause: object) -> RequestError:
    return RequestError(f"the adapter {adapter.name} cannot be used: {cause}", "invalid_adapter")


def read_adapter(adapter: Adapter, linears: Sequence[LinearModules]) -> dict[str, LowRank]:
    """Return each module's update in float32, with its scaling applied."""
    shapes = {name: (size, each.inputs) for each in linears for name, size in each.outputs}
    folder = Path(adapter.folder)
    try:
        config = _read_config(folder / "adapter_config.json")
        updates = {
            usual_name(module): _update(config, module, pair, shapes)
            for module, pair in _read_pairs(folder / "adapter_model.safetensors").items()
            if config.targets(module)
        }
    except ModelError as error:
        raise refusal(adapter, error) from None
    except re.error as error:
        raise refusal(adapter, f"{error.pattern!r} is not a valid pattern: {error}") from None
    if not updates:
        raise refusal(adapter, "it has no tensors for the modules that its config targets")
    return updates


def _read_config(path: Path) -> LoraConfig:
    try:
        stored = msgspec.convert(json.loads(path.read_bytes()), dict[str, Any])
        fields = {name: value for name, value in stored.items() if value is not None}
        config = msgspec.convert(fields, LoraConfig)
    except (OSError, ValueError) as error:
        raise ModelError(f"{path.name} cannot be read: {error}") from None
    if (kind := fields.get("peft_type", "LORA")) != "LORA":
        raise ModelError(f"its peft_type is {kind}, and only LORA is supported")
    if options := [name for name, value in fields.items() if value and UNSUPPORTED.fullmatch(name)]:
        raise ModelError(f"it has {' and '.join(options)}, and only plain LoRA is supported")
    if (init := fields.get("init_lora_weights", True)) not in PLAIN_INITS:
        raise ModelError(
            f"with init_lora_weights = {init} it may need changed base weights; "
            "have PEFT convert it to plain LoRA"
        )
    return config


def _read_pairs(path: Path) -> dict[str, dict[str, Tensor]]:
    """Return each module's "A" and "B"."""
    try:
        tensors = load_file(path)
    except (OSError, SafetensorError) as error:
        raise ModelError(f"{path.name} cannot be read: {error}") from None
    pairs: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        if not (match := TENSOR_NAME.fullmatch(name)):
            raise ModelError(f"{name} is not the lora_A or lora_B of a linear layer")
        if not tensor.is_floating_point():
            raise ModelError(f"{name} is {tensor.dtype}, and not floats")
        pairs.setdefault(match[1], {})[match[2]] = tensor
    return pairs


def _update(
    config: LoraConfig, module: str, pair: dict[str, Tensor], shapes: dict[str, tuple[int, int]]
) -> LowRank:
    if usual_name(module) not in shapes:
        raise ModelError(f"{module} is not one of this model's layers that LoRA can adapt")
    (outputs, inputs), rank = shapes[usual_name(module)], config.rank(module)
    if not 0 < rank <= MAX_RANK:
        raise ModelError(f"{module} has rank {rank}, which must be from 1 to {MAX_RANK}")
    for part, shape in (("A", [rank, inputs]), ("B", [outputs, rank])):
        if (found := list(pair[part].shape) if part in pair else "missing") != shape:
            needed = f"this model and rank {rank} need {shape}"
            raise ModelError(f"{module}.lora_{part} is {found}, but {needed}")
    update = _balanced(pair["A"].float(), pair["B"].float() * config.scaling(module))
    if not all(matrix.half().isfinite().all() for matrix in update):
        raise ModelError(f"{module} has values that are too large, or not finite")
    return update


def _balanced(down: Tensor, up: Tensor) -> LowRank:
    """Move a power of two from one matrix to the other, so that both suit float16's range."""
    down_exponent, up_exponent = (math.frexp(each.abs().max())[1] for each in (down, up))
    shift = torch.tensor((up_exponent - down_exponent) // 2)
    return LowRank(down.ldexp(shift), up.ldexp(-shift))


def _is_named(module: str, names: list[str] | str) -> bool:
    if isinstance(names, str):
        return bool(re.fullmatch(names, module))
    return any(f".{module}".endswith(f".{name}") for name in names)


def _by_pattern(values: dict[str, Any], module: str, default: float) -> float:
    matching = (value for key, value in values.items() if re.fullmatch(rf"(.*\.)?({key})", module))
    return float(next(matching, default))
