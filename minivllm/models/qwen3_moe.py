"""Qwen3 with a mixture of experts in all layers but the `dense_layers`."""

from typing import Any, Self

from minivllm.kernels.ops import ExpertsSpec
from minivllm.layers.mlp import FeedForward
from minivllm.layers.moe import MoE
from minivllm.layers.weights import Weights
from minivllm.models.qwen import Qwen3Config


class Qwen3MoeConfig(Qwen3Config, kw_only=True):
    num_experts: int
    num_experts_per_tok: int
    moe_intermediate_size: int
    norm_topk_prob: bool
    dense_layers: list[int] = []  # noqa: RUF012

    @classmethod
    def from_transformers(cls, hf: Any, **computed: Any) -> Self:
        layers = range(hf.num_hidden_layers)
        dense = [i for i in layers if i in hf.mlp_only_layers or (i + 1) % hf.decoder_sparse_step]
        windows = [hf.sliding_window or 0] * len(layers)
        return super().from_transformers(hf, dense_layers=dense, windows=windows)

    def mlp(self, weights: Weights, layer: int) -> FeedForward:
        if layer in self.dense_layers:
            return super().mlp(weights, layer)
        counts = self.num_experts, self.num_experts_per_tok
        spec = ExpertsSpec(*counts, self.activation, self.norm_topk_prob)
        return MoE(weights["mlp"], self.hidden_size, self.moe_intermediate_size, spec)
