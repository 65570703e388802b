"""A matrix on the device, and the file that saves quantizing it at every start."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from minivllm.kernels.cuda.quantized_product import QuantizedWeight
from minivllm.kernels.interface import Model, Recall, read_afresh
from minivllm.kernels.weight_file import Fields, open_weights


@dataclass(frozen=True)
class LinearWeight:
    weight: (
        Tensor | QuantizedWeight
    )  # with rows of zeros added, up to OUTPUT_ALIGNMENT; the bias likewise
    bias: Tensor | None
    outputs: int
    gated: bool
    dtype: torch.dtype  # of the activations


def load_cached(
    state_dir: Path,
    key: str,
    build: Callable[[Recall], Model],
    place: torch.device,
    adopt: Callable[[torch.dtype], torch.dtype],
) -> Model:
    """`adopt` is told the dtype of each matrix that comes from the file, and answers with ours."""

    def pack(keep: Recall) -> None:
        build(lambda name, read: keep(name, lambda: _to_fields(read())))

    if not (file := open_weights(state_dir, f"{key} cuda", pack)):
        return build(read_afresh)

    def recall(name: str, read: Callable[[], Any]) -> Any:
        if not (fields := file.recall(name, read)):
            return read()
        dtype = adopt(getattr(torch, fields["dtype"]))
        bias = None if fields["bias"] is None else torch.tensor(fields["bias"]).to(place, dtype)
        weight = QuantizedWeight.from_fields(fields, place)
        return LinearWeight(weight, bias, fields["outputs"], fields["gated"], dtype)

    return build(recall)


def _to_fields(made: Any) -> Fields:
    """Empty for a norm, which is quickly read again."""
    if not (isinstance(made, LinearWeight) and isinstance(made.weight, QuantizedWeight)):
        return {}
    return made.weight.to_fields() | {
        "bias": None if made.bias is None else made.bias.float().cpu().numpy(),
        "outputs": made.outputs,
        "gated": made.gated,
        "dtype": str(made.dtype).removeprefix("torch."),
    }
