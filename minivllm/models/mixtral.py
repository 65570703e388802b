"""Mixtral: Mistral, with a mixture of experts in place of each MLP."""

from minivllm.kernels.ops import ExpertsSpec
from minivllm.layers.moe import MoE
from minivllm.layers.weights import Weights
from minivllm.models.mistral import MistralConfig


class MixtralConfig(MistralConfig, kw_only=True):
    num_local_experts: int
    num_experts_per_tok: int

    def mlp(self, weights: Weights, layer: int) -> MoE:
        spec = ExpertsSpec(self.num_local_experts, self.num_experts_per_tok, self.activation)
        return MoE(weights["mlp"], self.hidden_size, self.intermediate_size, spec)
