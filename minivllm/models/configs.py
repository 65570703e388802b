"""From transformers' config of each architecture to the switches of our decoder."""

from dataclasses import replace
from typing import Any, Literal

from minivllm.models.spec import DecoderSpec, Rope

FULL, SLIDING = "full_attention", "sliding_attention"  # of `layer_types`


class Unsupported(Exception):
    """Our decoder lacks this, though transformers' layers may still run it."""


def gpt2(config: Any) -> DecoderSpec:
    if not config.scale_attn_weights or config.scale_attn_by_inverse_layer_idx:
        raise Unsupported("other than the usual attention scale")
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
        qkv_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
    )


def llama(config: Any) -> DecoderSpec:
    return replace(_like_llama(config), mlp_bias=config.mlp_bias, **_attention_biases(config))


def mistral(config: Any) -> DecoderSpec:
    every = [config.sliding_window or 0] * config.num_hidden_layers
    return replace(_like_llama(config), windows=every)


def qwen2(config: Any) -> DecoderSpec:
    return replace(_like_llama(config), qkv_bias=True, windows=windows(config))


def qwen3(config: Any) -> DecoderSpec:
    spec = replace(_like_llama(config), **_attention_biases(config))
    return replace(spec, head_norms=True, windows=windows(config))


def phi(config: Any) -> DecoderSpec:
    rope = _rope(config, part=config.rope_parameters["partial_rotary_factor"])
    return replace(
        _sizes(config, config.hidden_act, config.layer_norm_eps, [rope]),
        qkv_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
        head_bias=True,
        head_norms=config.qk_layernorm,
    )


def gemma3_text(config: Any) -> DecoderSpec:
    if config.attn_logit_softcapping or config.final_logit_softcapping:
        raise Unsupported("soft-capping")
    if config.use_bidirectional_attention:
        raise Unsupported("attention in both directions")
    ropes = [_rope(config, kind) for kind in (FULL, SLIDING) if kind in config.layer_types]
    return replace(
        _sizes(config, config.hidden_activation, config.rms_norm_eps, ropes),
        head_norms=True,
        embedding_scale=config.hidden_size**0.5,
        attention_scale=config.query_pre_attn_scalar**-0.5,
        windows=windows(config),
        **_attention_biases(config),
    )


def gemma3(config: Any) -> DecoderSpec:
    """The text model of a checkpoint that also sees images."""
    return replace(gemma3_text(config.text_config), tied_embedding=config.tie_word_embeddings)


def windows(config: Any) -> list[int]:
    size = getattr(config, "sliding_window", None) or 0
    kinds = getattr(config, "layer_types", None) or [SLIDING] * config.num_hidden_layers
    if others := set(kinds) - {FULL, SLIDING}:
        raise Unsupported(f"layers of the type {min(others)!r}")
    return [size if kind == SLIDING else 0 for kind in kinds]


def _like_llama(config: Any) -> DecoderSpec:
    return _sizes(config, config.hidden_act, config.rms_norm_eps, [_rope(config)])


def _sizes(config: Any, activation: str, epsilon: float, ropes: list[Rope]) -> DecoderSpec:
    return DecoderSpec(
        architecture=config.model_type,
        layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=_head_size(config),
        vocab_size=config.vocab_size,
        context_length=config.max_position_embeddings,
        activation=_activation(activation),
        norm_epsilon=epsilon,
        tied_embedding=config.tie_word_embeddings,
        ropes=ropes,
    )


def _attention_biases(config: Any) -> dict[str, Any]:
    return dict.fromkeys(("qkv_bias", "attention_out_bias"), config.attention_bias)


def _head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def _activation(name: str) -> Literal["gelu_tanh", "silu"]:
    if name in ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"):
        return "gelu_tanh"
    if name in ("silu", "swish"):
        return "silu"
    raise Unsupported(f"the activation {name!r}")


def _rope(config: Any, layer_type: str | None = None, part: float = 1) -> Rope:
    """It turns the first `part` of each head."""
    import torch
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind, size = rope["rope_type"], int(_head_size(config) * part)
    if not size or size % 2 or rope.get("partial_rotary_factor", 1) != part:
        raise Unsupported("rope over this part of a head")
    if kind in ("default", "dynamic"):  # dynamic scaling begins only past the context length
        exponents = torch.arange(0, size, 2, dtype=torch.float32) / size
        frequencies, amplitude = 1 / rope["rope_theta"] ** exponents, 1.0
    elif kind in ("linear", "llama3", "yarn"):
        frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    else:
        raise Unsupported(f"the rope scaling {kind!r}")
    return frequencies.tolist(), float(amplitude)
