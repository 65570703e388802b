"""Qwen2 and Qwen3: Llama, with a sliding window in the layers that `layer_types` names."""

from typing import Any, Self

from minivllm.layers.attention import Attention
from minivllm.layers.norm import RMSNorm
from minivllm.layers.weights import Weights
from minivllm.models.config import read_windows
from minivllm.models.llama import LlamaConfig


class Qwen2Config(LlamaConfig, kw_only=True):
    """Queries, keys and values have biases."""

    windows: list[int]

    @classmethod
    def from_transformers(cls, hf: Any, **computed: Any) -> Self:
        computed = {"windows": read_windows(hf), "mlp_bias": False} | computed
        return super().from_transformers(hf, **computed)

    def attention(self, weights: Weights, layer: int) -> Attention:
        spec = self.attention_spec(layer, self.rope, self.windows[layer])
        return Attention(weights, self.hidden_size, spec, qkv_bias=True, out_bias=False)


class Qwen3Config(Qwen2Config):
    """An RMSNorm on each query and key head takes the place of Qwen2's biases."""

    def attention(self, weights: Weights, layer: int) -> Attention:
        spec = self.attention_spec(layer, self.rope, self.windows[layer])
        heads = {"q_norm": spec.heads, "k_norm": spec.kv_heads}
        qk_norm = RMSNorm(weights, heads, spec.head_size, self.rms_norm_eps)
        bias = self.attention_bias
        return Attention(weights, self.hidden_size, spec, bias, bias, qk_norm)
