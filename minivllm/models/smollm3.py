"""SmolLM3: Llama, with no rope in some layers."""

from typing import Any, Self

from minivllm.layers.attention import Attention
from minivllm.layers.weights import Weights
from minivllm.models.config import read_windows
from minivllm.models.llama import LlamaConfig


class SmolLM3Config(LlamaConfig, kw_only=True):
    windows: list[int]
    has_rope: list[bool]  # by layer

    @classmethod
    def from_transformers(cls, hf: Any, **computed: Any) -> Self:
        """Despite its name, `no_rope_layers` has 1 for a layer with rope."""
        has_rope = [bool(hf.no_rope_layers[layer]) for layer in range(hf.num_hidden_layers)]
        return super().from_transformers(hf, windows=read_windows(hf), has_rope=has_rope)

    def attention(self, weights: Weights, layer: int) -> Attention:
        rope = self.rope if self.has_rope[layer] else None
        spec = self.attention_spec(layer, rope, self.windows[layer])
        return Attention(weights, self.hidden_size, spec, self.attention_bias, self.attention_bias)
