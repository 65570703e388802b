"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases."""

from typing import Any, Self

from minivllm.kernels.ops import SWIGLU_ALPHA, SWIGLU_LIMIT, ExpertsSpec
from minivllm.layers.attention import Attention
from minivllm.layers.moe import MoE
from minivllm.layers.weights import Weights
from minivllm.models.config import Unsupported, read_windows
from minivllm.models.llama import LlamaConfig


class GptOssConfig(LlamaConfig, kw_only=True):
    windows: list[int]
    num_local_experts: int
    num_experts_per_tok: int

    @classmethod
    def from_transformers(cls, hf: Any, **computed: Any) -> Self:
        if (hf.swiglu_alpha, hf.swiglu_limit) != (SWIGLU_ALPHA, SWIGLU_LIMIT):
            raise Unsupported("another swiglu_alpha or swiglu_limit")
        return super().from_transformers(hf, windows=read_windows(hf), activation="swiglu_oai")

    def attention(self, weights: Weights, layer: int) -> Attention:
        spec = self.attention_spec(layer, self.rope, self.windows[layer])
        sinks = weights.source.tensor(f"{weights.prefix}sinks", spec.heads)
        bias = self.attention_bias
        return Attention(weights, self.hidden_size, spec, bias, bias, sinks=sinks)

    def mlp(self, weights: Weights, layer: int) -> MoE:
        spec = ExpertsSpec(self.num_local_experts, self.num_experts_per_tok, self.activation)
        sizes = self.hidden_size, self.intermediate_size
        return MoE(weights["mlp"], *sizes, spec, router="router", bias=True)
