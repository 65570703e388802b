"""The table of architectures: how each one's config and tensor names map onto our decoder."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from minivllm.errors import ModelError
from minivllm.model.spec import DecoderSpec


@dataclass(frozen=True)
class Architecture:
    """Names lack their ".weight" or ".bias". Several names in a tuple are stacked into one."""

    read_config: Callable[[Any], DecoderSpec]  # from a transformers config
    prefix: str  # checkpoints come with and without it
    embedding: str
    positions: str | None
    layer: str
    attention_norm: str
    qkv: tuple[str, ...]
    attention_out: str
    mlp_norm: str
    mlp_in: tuple[str, ...]  # two names: the gate, then the values
    mlp_out: str
    final_norm: str
    head: str = "lm_head"
    layer_norm: bool = False  # centred and with a bias, not RMS
    transposed: bool = False  # a layer's matrices are stored as [inputs, outputs]


def _activation(name: str) -> Literal["gelu_tanh", "silu"]:
    if name in ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"):
        return "gelu_tanh"
    if name in ("silu", "swish"):
        return "silu"
    raise ModelError(f"the activation {name!r} is not supported")


def _rope(config: Any, head_size: int) -> dict[str, Any]:
    import torch
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters
    kind = rope["rope_type"]
    if head_size % 2 or rope.get("partial_rotary_factor", 1) != 1:
        raise ModelError("rope over part of a head is not supported")
    if kind in ("default", "dynamic"):  # dynamic scaling begins only past the context length
        exponents = torch.arange(0, head_size, 2, dtype=torch.float32) / head_size
        frequencies, amplitude = 1 / rope["rope_theta"] ** exponents, 1.0
    elif kind in ("linear", "llama3", "yarn"):
        frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](config)
    else:
        raise ModelError(f"the rope scaling {kind!r} is not supported")
    return {"rope_frequencies": frequencies.tolist(), "rope_amplitude": float(amplitude)}


def _gpt2(config: Any) -> DecoderSpec:
    if not config.scale_attn_weights or config.scale_attn_by_inverse_layer_idx:
        raise ModelError("GPT-2 with other than the usual attention scale is not supported")
    return DecoderSpec(
        architecture="gpt2",
        layers=config.n_layer,
        hidden_size=config.n_embd,
        mlp_size=config.n_inner or 4 * config.n_embd,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_size=config.n_embd // config.n_head,
        vocab_size=config.vocab_size,
        context_length=config.n_positions,
        activation=_activation(config.activation_function),
        norm_epsilon=config.layer_norm_epsilon,
        tied_embedding=config.tie_word_embeddings,
        attention_bias=True,
        mlp_bias=True,
    )


def _llama(config: Any) -> DecoderSpec:
    return DecoderSpec(
        architecture="llama",
        layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=config.head_dim,
        vocab_size=config.vocab_size,
        context_length=config.max_position_embeddings,
        activation=_activation(config.hidden_act),
        norm_epsilon=config.rms_norm_eps,
        tied_embedding=config.tie_word_embeddings,
        attention_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        **_rope(config, config.head_dim),
    )


# By the `model_type` of config.json.
ARCHITECTURES = {
    "gpt2": Architecture(
        read_config=_gpt2,
        prefix="transformer.",
        embedding="wte",
        positions="wpe",
        layer="h.{}.",
        attention_norm="ln_1",
        qkv=("attn.c_attn",),
        attention_out="attn.c_proj",
        mlp_norm="ln_2",
        mlp_in=("mlp.c_fc",),
        mlp_out="mlp.c_proj",
        final_norm="ln_f",
        layer_norm=True,
        transposed=True,
    ),
    "llama": Architecture(
        read_config=_llama,
        prefix="model.",
        embedding="embed_tokens",
        positions=None,
        layer="layers.{}.",
        attention_norm="input_layernorm",
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        attention_out="self_attn.o_proj",
        mlp_norm="post_attention_layernorm",
        mlp_in=("mlp.gate_proj", "mlp.up_proj"),
        mlp_out="mlp.down_proj",
        final_norm="norm",
    ),
}
