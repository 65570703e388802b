"""Mistral: Llama with no biases, and one sliding window in every layer."""

from typing import Any, Self

from minivllm.layers.attention import Attention
from minivllm.layers.weights import Weights
from minivllm.models.llama import LlamaConfig


class MistralConfig(LlamaConfig, kw_only=True):
    window: int = 0

    @classmethod
    def from_transformers(cls, hf: Any, **computed: Any) -> Self:
        return super().from_transformers(hf, window=hf.sliding_window or None, mlp_bias=False)

    def attention(self, weights: Weights, layer: int) -> Attention:
        spec = self.attention_spec(layer, self.rope, self.window)
        return Attention(weights, self.hidden_size, spec, qkv_bias=False, out_bias=False)
