"""Nomic's BERT: post-norm blocks with rope and a gated MLP, and no biases but the norms'."""

from typing import Any, Self

from minivllm.kernels.cache_spec import Rope
from minivllm.kernels.ops import VectorWeight
from minivllm.layers.encoder_attention import EncoderAttention
from minivllm.layers.linear import Linear
from minivllm.layers.mlp import MLP
from minivllm.layers.norm import LayerNorm
from minivllm.layers.weights import Weights
from minivllm.models.config import Unsupported, read_rope
from minivllm.models.encoders.base import Encoder, EncoderConfig, PostNormLayer

# Nomic's own code has other names than transformers, which passes over them.
OWN_NAMES = {
    "n_embd": "hidden_size",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "layer_norm_epsilon": "layer_norm_eps",
    "max_trained_positions": "max_position_embeddings",
}
OWN_SWITCHES = {  # with the only value that we run
    "activation_function": "swiglu",
    "rotary_emb_fraction": 1,
    "moe_every_n_layers": 0,
    **dict.fromkeys(("prenorm", "causal", "use_rms_norm", "rotary_emb_interleaved"), False),
    **dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "parallel_block"), False),
}


class NomicBertConfig(EncoderConfig, kw_only=True):
    rope: Rope

    @classmethod
    def from_transformers(cls, hf: Any, **computed: Any) -> Self:
        for name, usual in OWN_SWITCHES.items():
            if (value := getattr(hf, name, None)) not in (None, usual):
                raise Unsupported(f"{name} = {value!r}")
        for own, name in OWN_NAMES.items():
            setattr(hf, name, getattr(hf, own, None) or getattr(hf, name))
        hf.head_dim = hf.hidden_size // hf.num_attention_heads
        if theta := getattr(hf, "rotary_emb_base", None):
            hf.rope_parameters["rope_theta"] = theta
        return super().from_transformers(hf, rope=read_rope(hf))


class NomicBert(Encoder):
    def __init__(self, config: NomicBertConfig, weights: Weights) -> None:
        super().__init__(config, weights)
        rope = weights.ops.load_vector(config.rope.table(config.max_position_embeddings))
        self.embedding_norm = LayerNorm(
            weights, "emb_ln", config.hidden_size, config.layer_norm_eps
        )
        count = config.num_hidden_layers
        self.layers = [_layer(config, weights[f"encoder.layers.{i}"], rope) for i in range(count)]


def _layer(config: NomicBertConfig, weights: Weights, rope: VectorWeight) -> PostNormLayer:
    size, inner = config.hidden_size, config.intermediate_size
    qkv = Linear(weights, ["attn.Wqkv"], size, [size] * 3, bias=False)
    out = Linear(weights, ["attn.out_proj"], size, [size], bias=False)
    return PostNormLayer(
        EncoderAttention(weights.ops, config.encoder_spec(), qkv, out, rope),
        LayerNorm(weights, "norm1", size, config.layer_norm_eps),
        MLP(weights["mlp"], size, inner, config.activation, modules=("fc12", "fc11", "fc2")),
        LayerNorm(weights, "norm2", size, config.layer_norm_eps),
    )
