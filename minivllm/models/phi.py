"""Phi-1 and Phi-2: attention and the MLP side by side on one LayerNorm, and a partial rope."""

from typing import Any, Self

from minivllm.kernels.cache_spec import Rope
from minivllm.kernels.ops import ForwardBatch, Hidden
from minivllm.layers.attention import Attention
from minivllm.layers.mlp import MLP
from minivllm.layers.norm import LayerNorm
from minivllm.layers.weights import Weights
from minivllm.models.causal_lm import CausalLM
from minivllm.models.config import ModelConfig, read_rope


class PhiConfig(ModelConfig, kw_only=True):
    layer_norm_eps: float
    rope: Rope
    qk_layernorm: bool = False

    @classmethod
    def from_transformers(cls, hf: Any, **computed: Any) -> Self:
        rope = read_rope(hf, part=hf.rope_parameters["partial_rotary_factor"])
        return super().from_transformers(hf, rope=rope)


class PhiLayer:
    def __init__(self, config: PhiConfig, weights: Weights, index: int) -> None:
        size, inner = config.hidden_size, config.intermediate_size
        eps = config.layer_norm_eps
        spec = config.attention_spec(index, config.rope)
        heads = {"self_attn.q_layernorm": spec.heads, "self_attn.k_layernorm": spec.kv_heads}
        qk_norm = LayerNorm(weights, heads, spec.head_size, eps) if config.qk_layernorm else None
        modules = ("q_proj", "k_proj", "v_proj", "dense")
        self.norm = LayerNorm(weights, "input_layernorm", size, eps)
        self.mixer = Attention(weights["self_attn"], size, spec, True, True, qk_norm, modules)
        self.mlp = MLP(
            weights["mlp"], size, inner, config.activation, bias=True, modules=("fc1", "fc2")
        )

    def __call__(self, batch: ForwardBatch, x: Hidden) -> Hidden:
        normed = self.norm(x)
        x = self.mixer(batch, normed, residual=x)
        return self.mlp(self.mixer.output_rows(batch, normed), residual=x)


class Phi(CausalLM):
    def __init__(self, config: PhiConfig, weights: Weights) -> None:
        super().__init__(config, weights, bias="lm_head.bias")
        count = config.num_hidden_layers
        self.layers = [PhiLayer(config, weights[f"layers.{i}"], i) for i in range(count)]
        self.norm = LayerNorm(weights, "final_layernorm", config.hidden_size, config.layer_norm_eps)
