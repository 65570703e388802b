"""MPNet: RoBERTa, with a learned bias on each score for the distance from query to key."""

import math
from typing import Any, Self

import torch
from torch import Tensor

from minivllm.kernels.cache_spec import MAX_DISTANCE
from minivllm.kernels.ops import VectorWeight
from minivllm.layers.weights import Weights
from minivllm.models.encoders.bert import Modules, RobertaConfig

BUCKETS = 16  # on each side. The first half hold one distance each, and the rest ever more.


class MPNetConfig(RobertaConfig, kw_only=True):
    modules = Modules(
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        out="attention.attn.o",
        mixer_norm="attention.LayerNorm",
    )

    @classmethod
    def from_transformers(cls, hf: Any, **computed: Any) -> Self:
        return super().from_transformers(hf, first_position=2, type_vocab_size=None)

    def distance_bias(self, weights: Weights) -> VectorWeight:
        name = "encoder.relative_attention_bias.weight"
        table = weights.source.tensor(name, 2 * BUCKETS, self.num_attention_heads)
        distances = torch.arange(-MAX_DISTANCE, MAX_DISTANCE + 1)
        return weights.ops.load_vector(table[_buckets(distances)].t().float().contiguous())


def _buckets(distances: Tensor) -> Tensor:
    exact, size = BUCKETS // 2, distances.abs()
    scaled = (size.clamp(min=exact).float() / exact).log() / math.log(MAX_DISTANCE / exact)
    far = (exact + (scaled * exact).long()).clamp(max=BUCKETS - 1)
    return torch.where(size < exact, size, far) + BUCKETS * (distances > 0)
