"""The `WeightSource` for floats in safetensors files. It rounds them to the chosen precision."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from safetensors import safe_open
from torch import Tensor

from minivllm.errors import ModelError
from minivllm.kernels.interface import FLOATS
from minivllm.kernels.quantized import Matrix, Quantized
from minivllm.kernels.rounding import BITS, quantize
from minivllm.layers.weights import Projection
from minivllm.loader.formats.safetensors_experts import (
    Module,
    find_experts,
    stack_biases,
    stack_experts,
)
from minivllm.loader.formats.safetensors_files import Stored, list_tensors

PREFIXES = (  # each may or may not be there
    *("bert.", "distilbert.", "mpnet.", "nomic_bert.", "roberta."),
    *("transformer.", "model.", "language_model.", "model.", "text_model."),
)
OLDER_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
# Mixtral's and Granite's mixtures each have two sets of names. What follows "block_sparse_moe.":
ALIASES = {
    r"gate\.": "mlp.gate.",
    r"(experts\.\d+)\.w1\.": r"mlp.\1.gate_proj.",
    r"(experts\.\d+)\.w3\.": r"mlp.\1.up_proj.",
    r"(experts\.\d+)\.w2\.": r"mlp.\1.down_proj.",
    r"input_linear\.weight": "block_sparse_moe.experts.gate_up_proj",
    r"output_linear\.weight": "block_sparse_moe.experts.down_proj",
    r"router\.weight": "block_sparse_moe.router.layer.weight",
}


class SafetensorsSource:
    def __init__(self, files: Sequence[str], precision: str) -> None:
        self._precision = precision
        self._dtype = FLOATS.get(precision)
        self._bits = BITS.get(precision)
        self.quantized = self._bits is not None  # whether any matrix comes as codes
        self._modules: dict[str, dict[str, Stored]] = {}  # then by the last part of the name
        for each in list_tensors(files):
            module, _, part = usual_name(each.name).rpartition(".")
            self._modules.setdefault(module, {})[part] = each

    def tie_head(self) -> None:
        """Of two tied tensors a checkpoint may keep either, so let the head be the embedding."""
        for name in ("embed_tokens", "wte"):
            self._modules.setdefault(name, self._modules.get("lm_head", {}))

    def matrix(
        self, names: Sequence[str], outputs: Sequence[int], inputs: int, transposed: bool
    ) -> list[Tensor | Quantized]:
        weight = self._floats(names, (sum(outputs), inputs), transposed)
        # The last part is the values or the up projection, where rounding errors matter most.
        return [quantize(weight, self._bits, outputs[-1]) if self._bits else weight]

    def experts(
        self, prefix: str, projection: Projection, count: int, outputs: int, inputs: int
    ) -> tuple[Tensor | Quantized, Tensor | None]:
        name = f"{prefix}experts"
        modules = find_experts(self._load_modules, name, projection, count, outputs)
        weight = stack_experts(name, [self._decode(module, inputs) for module in modules])
        if self._bits and isinstance(weight, Tensor):
            weight = quantize(weight, self._bits)
        return weight, stack_biases(modules)

    def table(self, name: str, rows: int, width: int) -> Tensor | Quantized:
        """Tables suffer most from rounding, so they keep 8 bits."""
        weight = self._floats([name], (rows, width), False)
        return quantize(weight, 8) if self._bits else weight

    def vector(self, names: Sequence[str], size: int) -> Tensor:
        return _stack(names, list(map(self._read, names)), (size,))

    def tensor(self, name: str, *shape: int) -> Tensor:
        tensor = self._read(name)
        if list(tensor.squeeze().shape) != [size for size in shape if size != 1]:
            found = list(tensor.shape)
            raise ModelError(f"{name} is {found}, but config.json implies {list(shape)}")
        return tensor.reshape(shape)

    def precision_of(self, name: str) -> str:
        if self._dtype or self._bits:
            return self._precision
        dtype = self._read(name).dtype
        return next(precision for precision, each in FLOATS.items() if each == dtype)

    def _decode(self, module: Module, inputs: int, transposed: bool = False) -> Matrix:
        name = f"{module.name}.weight"
        weight = _checked(name, module.tensors.get("weight"))
        parts = [weight.t() if transposed else weight]
        return self._converted(name, _stack([name], parts, (module.outputs, inputs)))

    def _floats(self, names: Sequence[str], shape: tuple[int, int], transposed: bool) -> Tensor:
        parts = [part.t() if transposed else part for part in map(self._read, names)]
        return self._converted(names[0], _stack(names, parts, shape))

    def _converted(self, name: str, weight: Tensor) -> Tensor:
        if self._dtype is None or self._dtype == weight.dtype:
            return weight
        converted = weight.to(self._dtype)
        if converted.isinf().any():
            raise ModelError(
                f"{_modules([name])} has values too large for {self._dtype}; use bf16 or fp32"
            )
        return converted

    def _read(self, name: str) -> Tensor:
        module, _, part = name.rpartition(".")
        return _checked(name, self._load_modules([module])[module].get(part))

    def _load_modules(self, names: Iterable[str]) -> dict[str, dict[str, Tensor]]:
        """Open each file anew, so that its pages do not pile up, but only once: that is slow."""
        loaded: dict[str, dict[str, Tensor]] = {name: {} for name in names}
        by_file = defaultdict(list)
        for name in loaded:
            for part, stored in self._modules.get(name, {}).items():
                by_file[stored.file].append((name, part, stored.name))
        for path, wanted in by_file.items():
            with safe_open(path, "pt") as file:
                for name, part, key in wanted:
                    loaded[name][part] = file.get_tensor(key)
        return loaded


def usual_name(stored: str) -> str:
    name = functools.reduce(str.removeprefix, PREFIXES, stored)
    for older, usual in OLDER_NAMES.items():
        name = name.replace(older, usual)
    for pattern, usual in ALIASES.items() if "block_sparse_moe" in name else ():
        name = re.sub(rf"block_sparse_moe\.{pattern}", usual, name)
    return name


def _checked(name: str, tensor: Tensor | None) -> Tensor:
    if tensor is None:
        raise ModelError(f"the checkpoint has no tensor {name}")
    if tensor.dtype not in FLOATS.values():
        raise ModelError(f"{name} is {tensor.dtype}; only fp32, bf16 and fp16 are supported")
    return tensor


def _stack(names: Sequence[str], parts: list[Tensor], shape: tuple[int, ...]) -> Tensor:
    alike = all(part.ndim == len(shape) and part.shape[1:] == shape[1:] for part in parts)
    if not alike or sum(len(part) for part in parts) != shape[0]:
        found = " + ".join(str(list(part.shape)) for part in parts)
        raise ModelError(f"{_modules(names)} is {found}, but config.json implies {list(shape)}")
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def _modules(names: Sequence[str]) -> str:
    return " + ".join(name.rpartition(".")[0] for name in names)
