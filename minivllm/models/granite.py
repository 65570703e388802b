"""Granite: Llama with multipliers for the embedding, attention, each branch and the logits.

The hidden state is held divided by the branches' multiplier, so that a branch is simply added.
Only norms read that state, and for them the division changes nothing but what epsilon weighs.
"""

from typing import Any, Self

from minivllm.kernels.ops import ExpertsSpec, Hidden
from minivllm.layers.attention import Attention
from minivllm.layers.moe import MoE
from minivllm.layers.norm import RMSNorm
from minivllm.layers.weights import Weights
from minivllm.models.config import Unsupported
from minivllm.models.llama import Llama, LlamaConfig

MULTIPLIERS = (
    "embedding_multiplier",
    "attention_multiplier",
    "residual_multiplier",
    "logits_scaling",
)


class GraniteConfig(LlamaConfig, kw_only=True):
    embedding_multiplier: float
    attention_multiplier: float
    residual_multiplier: float
    logits_scaling: float

    @classmethod
    def from_transformers(cls, hf: Any, **computed: Any) -> Self:
        if min(getattr(hf, name) for name in MULTIPLIERS) <= 0:
            raise Unsupported("a multiplier that is not positive")
        return super().from_transformers(hf, **computed)

    def norm(self, weights: Weights, module: str) -> RMSNorm:
        eps = self.rms_norm_eps / self.residual_multiplier**2
        return RMSNorm(weights, module, self.hidden_size, eps)

    def attention(self, weights: Weights, layer: int) -> Attention:
        spec = self.attention_spec(layer, self.rope, scale=self.attention_multiplier)
        return Attention(weights, self.hidden_size, spec, self.attention_bias, self.attention_bias)


class GraniteMoeConfig(GraniteConfig, kw_only=True):
    num_local_experts: int
    num_experts_per_tok: int

    def mlp(self, weights: Weights, layer: int) -> MoE:
        spec = ExpertsSpec(self.num_local_experts, self.num_experts_per_tok, self.activation)
        sizes = self.hidden_size, self.intermediate_size
        return MoE(weights["block_sparse_moe"], *sizes, spec, router="router.layer")


class Granite(Llama):
    def __init__(self, config: GraniteConfig, weights: Weights) -> None:
        super().__init__(config, weights)
        self.embedding_scale = config.embedding_multiplier / config.residual_multiplier
        self._logits_scale = 1 / config.logits_scaling

    def logits(self, x: Hidden) -> Hidden:
        return super().logits(self._ops.scale(x, self._logits_scale))
