"""Phi-3 and Phi-4: Llama with fused projections, and perhaps a partial rope or longrope."""

from typing import Any, Self

from msgspec.structs import replace

from minivllm.kernels.cache_spec import Rope
from minivllm.layers.attention import Attention
from minivllm.layers.mlp import MLP
from minivllm.layers.weights import Weights
from minivllm.models.config import read_rope
from minivllm.models.llama import LlamaConfig


class Phi3Config(LlamaConfig, kw_only=True):
    window: int = 0
    # With longrope, `rope` has the long factors, and these are for the original context.
    short_rope: Rope | None = None
    short_length: int = 0

    @classmethod
    def from_transformers(cls, hf: Any, **computed: Any) -> Self:
        context = hf.max_position_embeddings
        part = hf.rope_parameters["partial_rotary_factor"]
        computed["rope"] = read_rope(hf, part=part, length=context)
        if hf.rope_parameters["rope_type"] == "longrope":
            length = hf.rope_parameters["original_max_position_embeddings"]
            computed["short_rope"] = read_rope(hf, part=part, length=length)
            computed["short_length"] = length
        if 0 < (hf.sliding_window or 0) < context:
            computed["window"] = hf.sliding_window
        return super().from_transformers(hf, **computed)

    def for_length(self, length: int) -> Self:
        """transformers switches factors as a sequence grows, which cached keys cannot follow."""
        short = self.short_rope and length <= self.short_length
        return replace(self, rope=self.short_rope) if short else self

    @property
    def numerics(self) -> str:
        return ", long rope factors" if self.short_rope not in (None, self.rope) else ""

    def attention(self, weights: Weights, layer: int) -> Attention:
        spec = self.attention_spec(layer, self.rope, self.window)
        modules = ("qkv_proj", "o_proj")
        return Attention(weights, self.hidden_size, spec, False, False, modules=modules)

    def mlp(self, weights: Weights, layer: int) -> MLP:
        sizes = self.hidden_size, self.intermediate_size
        modules = ("gate_up_proj", "down_proj")
        return MLP(weights["mlp"], *sizes, self.activation, modules=modules, fused=True)
