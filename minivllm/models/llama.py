"""Llama: pre-norm blocks with RMSNorm, grouped-query attention with rope, and a gated MLP."""

from collections.abc import Callable
from typing import Any, Self

from minivllm.kernels.cache_spec import Rope
from minivllm.kernels.ops import ForwardBatch, Hidden
from minivllm.layers.attention import Attention
from minivllm.layers.mixer import Mixer
from minivllm.layers.mlp import MLP, FeedForward
from minivllm.layers.norm import RMSNorm
from minivllm.layers.weights import Weights
from minivllm.models.causal_lm import CausalLM, DecoderLayer
from minivllm.models.config import ModelConfig, read_rope


class LlamaConfig(ModelConfig, kw_only=True):
    rms_norm_eps: float
    rope: Rope
    attention_bias: bool = False
    mlp_bias: bool = False

    @classmethod
    def from_transformers(cls, hf: Any, **computed: Any) -> Self:
        if "rope" not in computed:
            computed["rope"] = read_rope(hf)
        return super().from_transformers(hf, **computed)

    def mixer(self, weights: Weights, layer: int) -> Mixer:
        """Many families differ from Llama only in this method and the next three."""
        return self.attention(weights["self_attn"], layer)

    def mlp(self, weights: Weights, layer: int) -> FeedForward:
        sizes = self.hidden_size, self.intermediate_size
        return MLP(weights["mlp"], *sizes, self.activation, self.mlp_bias)

    def norm(self, weights: Weights, module: str) -> RMSNorm:
        return RMSNorm(weights, module, self.hidden_size, self.rms_norm_eps)

    def attention(self, weights: Weights, layer: int) -> Attention:
        spec = self.attention_spec(layer, self.rope)
        return Attention(weights, self.hidden_size, spec, self.attention_bias, self.attention_bias)


class LlamaLayer:
    def __init__(self, config: LlamaConfig, weights: Weights, index: int) -> None:
        self.mixer_norm = config.norm(weights, "input_layernorm")
        self.mixer = config.mixer(weights, index)
        self.mlp_norm = config.norm(weights, "post_attention_layernorm")
        self.mlp = config.mlp(weights, index)

    def __call__(self, batch: ForwardBatch, x: Hidden) -> Hidden:
        x = self.mixer(batch, self.mixer_norm(x), residual=x)
        return self.mlp(self.mlp_norm(x), residual=x)


class Llama(CausalLM):
    layer_type: Callable[[Any, Weights, int], DecoderLayer] = LlamaLayer

    def __init__(self, config: LlamaConfig, weights: Weights) -> None:
        super().__init__(config, weights)
        count = config.num_hidden_layers
        self.layers = [self.layer_type(config, weights[f"layers.{i}"], i) for i in range(count)]
        self.norm = config.norm(weights, "norm")
