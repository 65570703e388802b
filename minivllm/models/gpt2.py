"""GPT-2: learned positions, pre-norm blocks with LayerNorm, a plain MLP, and biases throughout."""

from dataclasses import replace
from typing import Any, Self

from minivllm.kernels.ops import ForwardBatch, Hidden
from minivllm.layers.attention import Attention
from minivllm.layers.linear import embedding
from minivllm.layers.mlp import MLP
from minivllm.layers.norm import LayerNorm
from minivllm.layers.weights import Weights
from minivllm.models.causal_lm import CausalLM
from minivllm.models.config import ModelConfig, Unsupported


class GPT2Config(ModelConfig, kw_only=True):
    activation_key = "activation_function"
    layer_norm_epsilon: float

    @classmethod
    def from_transformers(cls, hf: Any, **computed: Any) -> Self:
        if not hf.scale_attn_weights or hf.scale_attn_by_inverse_layer_idx:
            raise Unsupported("other than the usual attention scale")
        return super().from_transformers(
            hf,
            intermediate_size=hf.n_inner or 4 * hf.n_embd,
            num_key_value_heads=hf.n_head,
            head_dim=hf.n_embd // hf.n_head,
        )


class GPT2Layer:
    def __init__(self, config: GPT2Config, weights: Weights, index: int) -> None:
        size, inner = config.hidden_size, config.intermediate_size
        spec = config.attention_spec(index)
        self.ln_1 = LayerNorm(weights, "ln_1", size, config.layer_norm_epsilon)
        self.mixer = Attention(
            weights["attn"], size, spec, qkv_bias=True, out_bias=True, modules=("c_attn", "c_proj")
        )
        self.ln_2 = LayerNorm(weights, "ln_2", size, config.layer_norm_epsilon)
        self.mlp = MLP(
            weights["mlp"], size, inner, config.activation, bias=True, modules=("c_fc", "c_proj")
        )

    def __call__(self, batch: ForwardBatch, x: Hidden) -> Hidden:
        x = self.mixer(batch, self.ln_1(x), residual=x)
        return self.mlp(self.ln_2(x), residual=x)


class GPT2(CausalLM):
    def __init__(self, config: GPT2Config, weights: Weights) -> None:
        super().__init__(config, weights, tokens="wte")
        size = config.hidden_size
        self.positions = embedding(weights, "wpe", config.max_position_embeddings, size)
        conv1d = replace(weights, transposed=True)
        count = config.num_hidden_layers
        self.layers = [GPT2Layer(config, conv1d[f"h.{i}"], i) for i in range(count)]
        self.norm = LayerNorm(weights, "ln_f", size, config.layer_norm_epsilon)
