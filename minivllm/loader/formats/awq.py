"""AWQ in its GEMM packing: a row for each input, and eight outputs in each int32."""

import torch
from torch import Tensor

from minivllm.kernels.quantized import Quantized
from minivllm.loader.formats.stored_module import StoredModule, unpack, words_for

NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of a word's outputs lies


def read_awq(module: StoredModule) -> Quantized:
    def by_output(part: str, rows: int) -> Tensor:
        words = module.tensor(part, [torch.int32], rows, words_for(module.outputs, 4))
        nibbles: Tensor = unpack(words, 4, 8 * words.shape[1]).t().unflatten(0, (-1, 8))
        return nibbles[:, NIBBLES].flatten(0, 1)[: module.outputs]

    codes = by_output("qweight", module.inputs)
    scales = module.scales("scales")
    return module.integers(4, codes, scales.t(), by_output("qzeros", len(scales)))
