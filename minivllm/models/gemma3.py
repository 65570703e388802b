"""Gemma 3: a norm before and after each branch, QK norm, and local layers between global ones."""

import functools
from typing import Any, Self

from minivllm.kernels.cache_spec import Rope
from minivllm.kernels.ops import ForwardBatch, Hidden
from minivllm.layers.attention import Attention
from minivllm.layers.mlp import MLP
from minivllm.layers.norm import RMSNorm
from minivllm.layers.weights import Weights
from minivllm.models.causal_lm import CausalLM
from minivllm.models.config import ModelConfig, Unsupported, read_rope, read_windows


class Gemma3Config(ModelConfig, kw_only=True):
    activation_key = "hidden_activation"
    rms_norm_eps: float
    query_pre_attn_scalar: float
    layer_types: list[str]
    windows: list[int]
    ropes: dict[str, Rope]  # by layer type
    attention_bias: bool = False

    @classmethod
    def from_transformers(cls, hf: Any, **computed: Any) -> Self:
        """Of a checkpoint that also sees images, read the text model."""
        text = hf.get_text_config()
        if text.attn_logit_softcapping or text.final_logit_softcapping:
            raise Unsupported("soft-capping")
        if text.use_bidirectional_attention:
            raise Unsupported("attention in both directions")
        return super().from_transformers(
            text,
            windows=read_windows(text),
            ropes={kind: read_rope(text, kind) for kind in sorted(set(text.layer_types))},
            tie_word_embeddings=hf.tie_word_embeddings,
        )


class GemmaRMSNorm(RMSNorm):
    offset = 1


class Gemma3Layer:
    def __init__(self, config: Gemma3Config, weights: Weights, index: int) -> None:
        size = config.hidden_size
        norm = functools.partial(GemmaRMSNorm, weights, eps=config.rms_norm_eps)
        rope = config.ropes[config.layer_types[index]]
        scale = config.query_pre_attn_scalar**-0.5
        spec = config.attention_spec(index, rope, config.windows[index], scale)
        heads = {"self_attn.q_norm": spec.heads, "self_attn.k_norm": spec.kv_heads}
        qk_norm = norm(heads, spec.head_size)
        bias = config.attention_bias
        self.pre_attention_norm = norm("input_layernorm", size)
        self.mixer = Attention(weights["self_attn"], size, spec, bias, bias, qk_norm)
        self.post_attention_norm = norm("post_attention_layernorm", size)
        self.pre_mlp_norm = norm("pre_feedforward_layernorm", size)
        self.mlp = MLP(weights["mlp"], size, config.intermediate_size, config.activation)
        self.post_mlp_norm = norm("post_feedforward_layernorm", size)

    def __call__(self, batch: ForwardBatch, x: Hidden) -> Hidden:
        attended = self.mixer(batch, self.pre_attention_norm(x))
        x = self.post_attention_norm(attended, residual=self.mixer.output_rows(batch, x))
        return self.post_mlp_norm(self.mlp(self.pre_mlp_norm(x)), residual=x)


class Gemma3(CausalLM):
    def __init__(self, config: Gemma3Config, weights: Weights) -> None:
        super().__init__(config, weights)
        self.embedding_scale = config.hidden_size**0.5
        count = config.num_hidden_layers
        self.layers = [Gemma3Layer(config, weights[f"layers.{i}"], i) for i in range(count)]
        self.norm = GemmaRMSNorm(weights, "norm", config.hidden_size, config.rms_norm_eps)
