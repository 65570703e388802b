"""Granite: Llama with multipliers for the embedding, attention, each branch and the logits."""

from minivllm.kernels.ops import ExpertsSpec, ForwardBatch, Hidden
from minivllm.layers.attention import Attention
from minivllm.layers.moe import MoE
from minivllm.layers.weights import Weights
from minivllm.models.llama import Llama, LlamaConfig, LlamaLayer


class GraniteConfig(LlamaConfig, kw_only=True):
    embedding_multiplier: float
    attention_multiplier: float
    residual_multiplier: float
    logits_scaling: float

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


class GraniteLayer(LlamaLayer):
    def __init__(self, config: GraniteConfig, weights: Weights, index: int) -> None:
        super().__init__(config, weights, index)
        self._multiplier = config.residual_multiplier
        self._ops = weights.ops

    def __call__(self, batch: ForwardBatch, x: Hidden) -> Hidden:
        mixed = self.mixer(batch, self.mixer_norm(x))
        x = self._ops.scale(mixed, self._multiplier, self.mixer.output_rows(batch, x))
        return self._ops.scale(self.mlp(self.mlp_norm(x)), self._multiplier, x)


class Granite(Llama):
    layer_type = GraniteLayer

    def __init__(self, config: GraniteConfig, weights: Weights) -> None:
        super().__init__(config, weights)
        self.embedding_scale = config.embedding_multiplier
        self._logits_scale = 1 / config.logits_scaling

    def logits(self, x: Hidden) -> Hidden:
        return super().logits(self._ops.scale(x, self._logits_scale))
