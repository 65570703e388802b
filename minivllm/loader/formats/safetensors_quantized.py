"""The `WeightSource` for quantized checkpoints in safetensors files. It keeps their codes."""

from collections.abc import Callable, Sequence

from torch import Tensor

from minivllm.errors import ModelError, SettingsError
from minivllm.kernels.interface import FLOATS
from minivllm.kernels.quantized import Matrix, Quantized
from minivllm.kernels.rounding import BITS
from minivllm.loader.formats.awq import read_awq
from minivllm.loader.formats.compressed_tensors import read_compressed_tensors
from minivllm.loader.formats.fp8 import read_fp8
from minivllm.loader.formats.gptq import read_gptq
from minivllm.loader.formats.mxfp4 import read_mxfp4
from minivllm.loader.formats.safetensors import SafetensorsSource
from minivllm.loader.formats.safetensors_experts import Module
from minivllm.loader.formats.stored_module import StoredModule
from minivllm.settings import EngineSettings
from minivllm.wire.messages import Manifest, Quantization

READERS: dict[str, Callable[[StoredModule], Quantized]] = {
    "awq": read_awq,
    "gptq": read_gptq,
    "gptq_v2": read_gptq,
    "compressed-tensors": read_compressed_tensors,
    "fp8": read_fp8,
    "mxfp4": read_mxfp4,
}


def open_safetensors(manifest: Manifest, settings: EngineSettings) -> SafetensorsSource:
    scheme = manifest.quantization
    if scheme is None:
        return SafetensorsSource(manifest.weight_files, settings.precision)
    about = f"{manifest.name} is quantized with {scheme.method}"
    if settings.precision in BITS:
        raise SettingsError(
            f"{about}, and precision = {settings.precision} would round it again; "
            "leave that at auto"
        )
    if settings.precision == "auto" and settings.arithmetic != "auto":
        raise SettingsError(
            f"{about}, which has its own arithmetic. For arithmetic = {settings.arithmetic}, "
            "dequantize it with precision = fp32, bf16 or fp16"
        )
    return QuantizedSource(manifest.weight_files, settings.precision, scheme)


class QuantizedSource(SafetensorsSource):
    """Modules in floats stay floats. A `precision` other than auto dequantizes the others."""

    def __init__(self, files: Sequence[str], precision: str, scheme: Quantization) -> None:
        super().__init__(files, precision)
        self._scheme = scheme
        self.quantized = precision == "auto"

    def matrix(
        self, names: Sequence[str], outputs: Sequence[int], inputs: int, transposed: bool
    ) -> list[Matrix]:
        rows = outputs if len(names) > 1 else [sum(outputs)]  # one module may hold Q, K and V
        pairs = zip(names, rows, strict=True)
        return [self._module(name, (count, inputs), transposed) for name, count in pairs]

    def table(self, name: str, rows: int, width: int) -> Matrix:
        table = self._module(name, (rows, width), False)
        if isinstance(table, Tensor) or name == "lm_head.weight":
            return table
        # The CPU can multiply by FP8 and by reordered codes, but cannot look their rows up.
        plain = table.order is None and not table.codes.is_floating_point()
        return table if plain else table.floats().to(table.dtype)

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Some checkpoints quantize a router too."""
        if len(shape) != 2 or not name.endswith(".weight"):
            return super().tensor(name, *shape)
        module = name.removesuffix(".weight")
        if self._modules.get(module, {}).keys() <= {"weight", "bias"}:
            return super().tensor(name, *shape)
        weight = self._module(name, (shape[0], shape[1]), False)
        return weight.floats() if isinstance(weight, Quantized) else weight

    def precision_of(self, name: str) -> str:
        return self._scheme.method if self.quantized else self._precision

    def _module(self, name: str, shape: tuple[int, int], transposed: bool) -> Matrix:
        module = name.removesuffix(".weight")
        tensors = self._load_modules([module])[module]
        return self._decode(Module(module, tensors, shape[0]), shape[1], transposed)

    def _decode(self, module: Module, inputs: int, transposed: bool = False) -> Matrix:
        name = f"{module.name}.weight"
        weight = module.tensors.get("weight")
        if not module.tensors or (weight is not None and weight.dtype in FLOATS.values()):
            return super()._decode(module, inputs, transposed)
        if transposed and weight is not None:
            raise ModelError(f"{name} is a quantized Conv1D weight, whose layout is not defined")
        codes = READERS[self._scheme.method](StoredModule(*module, inputs, self._scheme))
        return codes if self.quantized else self._converted(name, codes.floats())
