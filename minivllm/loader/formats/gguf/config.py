"""Read a GGUF file's metadata as the config that its family has from transformers."""

import re
from typing import Annotated, Any

import msgspec
import transformers

from minivllm.errors import ModelError
from minivllm.loader.formats.gguf.architectures import ARCHITECTURES, Count, attention_heads
from minivllm.loader.formats.gguf.checkpoint import ROPE_FACTORS, Checkpoint
from minivllm.loader.formats.gguf.tensors import to_floats
from minivllm.models.config import FULL, SLIDING, ModelConfig, Unsupported
from minivllm.models.llama import LlamaConfig
from minivllm.models.registry import FAMILIES

Positive = Annotated[float, msgspec.Meta(gt=0)]
Options = dict[str, Any]
DEFAULT_THETA = 10_000.0
GEMMA_WINDOW_PERIOD = 6  # five layers with a window, then one without
GEMMA_27B_LAYERS = 62  # the one size whose attention scale is not its head's; the file does not say


def read_config(checkpoint: Checkpoint) -> tuple[str, ModelConfig]:
    """Return the `model_type`, and its config."""
    model_type = ARCHITECTURES[checkpoint.architecture].model_type
    try:
        options = _sizes(checkpoint) | OPTIONS[model_type](checkpoint)
        config = FAMILIES[model_type][0].from_transformers(
            transformers.AutoConfig.for_model(model_type, **options)
        )
        if isinstance(config, LlamaConfig) and ROPE_FACTORS in checkpoint.tensors:
            _apply_rope_factors(checkpoint, config)
    except Unsupported as error:
        raise ModelError(f"{checkpoint.path} has {error}, which we do not run from GGUF") from None
    except ModelError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())
        raise ModelError(f"the metadata of {checkpoint.path} is not usable: {cause}") from None
    return model_type, config


def _sizes(checkpoint: Checkpoint) -> Options:
    if not checkpoint.get(".attention.causal", bool, True):
        raise Unsupported("attention in both directions")
    layers = checkpoint.get(".block_count", Count)
    return {
        "vocab_size": checkpoint.tensor("token_embd.weight").shape[0],
        "hidden_size": checkpoint.get(".embedding_length", Count),
        "intermediate_size": checkpoint.tensor(f"blk.{layers - 1}.ffn_up.weight").shape[0],
        "num_hidden_layers": layers,
        "num_attention_heads": attention_heads(checkpoint).queries,
        "max_position_embeddings": checkpoint.get(".context_length", Count),
        "tie_word_embeddings": "output.weight" not in checkpoint.tensors,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def _gpt2(checkpoint: Checkpoint) -> Options:
    return {
        "n_inner": checkpoint.tensor("blk.0.ffn_up.weight").shape[0],
        "layer_norm_epsilon": checkpoint.get(".attention.layer_norm_epsilon", Positive),
    }


def _phi(checkpoint: Checkpoint) -> Options:
    heads = attention_heads(checkpoint)
    rotated = checkpoint.get(".rope.dimension_count", Count)
    part = (rotated + 0.5) / heads.size  # so that rounding down gives `rotated` back
    return {
        "num_key_value_heads": heads.keys,
        "layer_norm_eps": checkpoint.get(".attention.layer_norm_epsilon", Positive),
        "rope_parameters": _rope(checkpoint) | {"partial_rotary_factor": part},
    }


def _llama(checkpoint: Checkpoint) -> Options:
    heads = attention_heads(checkpoint)
    if checkpoint.get(".rope.dimension_count", Count, heads.size) != heads.size:
        raise Unsupported("rope over part of a head")
    names = " ".join(checkpoint.tensors)
    return {
        "num_key_value_heads": heads.keys,
        "head_dim": heads.size,
        "rms_norm_eps": checkpoint.get(".attention.layer_norm_rms_epsilon", Positive),
        "rope_parameters": _rope(checkpoint),
        "attention_bias": bool(re.search(r"attn_\w+\.bias", names)),
        "mlp_bias": bool(re.search(r"ffn_\w+\.bias", names)),
    }


def _gemma3(checkpoint: Checkpoint) -> Options:
    heads = attention_heads(checkpoint)
    layers = checkpoint.get(".block_count", Count)
    window = checkpoint.get(".attention.sliding_window", int, 0)
    local = checkpoint.get(".attention.sliding_window_pattern", int | list[bool], None)
    if not isinstance(local, list):
        period = GEMMA_WINDOW_PERIOD if local is None else local
        local = [not period or (layer + 1) % period for layer in range(layers)]
    theta = checkpoint.get(".rope.freq_base_swa", Positive, DEFAULT_THETA)
    width = checkpoint.get(".embedding_length", Count) // heads.queries
    return _llama(checkpoint) | {
        "sliding_window": window or None,
        "layer_types": [SLIDING if window and each else FULL for each in local],
        "rope_parameters": {
            FULL: _rope(checkpoint),
            SLIDING: {"rope_type": "default", "rope_theta": theta},
        },
        "query_pre_attn_scalar": width if layers == GEMMA_27B_LAYERS else heads.size,
        "final_logit_softcapping": checkpoint.get(".final_logit_softcapping", float, None),
    }


def _rope(checkpoint: Checkpoint) -> Options:
    theta = checkpoint.get(".rope.freq_base", Positive, DEFAULT_THETA)
    kind = checkpoint.get(".rope.scaling.type", str, "linear")
    factor = checkpoint.get(".rope.scale_linear", float, 0)  # its name in older files
    factor = checkpoint.get(".rope.scaling.factor", float, factor)
    if kind not in ("none", "linear", "yarn"):
        raise Unsupported(f"the rope scaling {kind!r}")
    if checkpoint.get(".rope.scaling.attn_factor", float, 1) != 1:
        raise Unsupported("a rope.scaling.attn_factor")
    if kind == "none" or not factor:
        return {"rope_type": "default", "rope_theta": theta}
    rope = {"rope_type": kind, "rope_theta": theta, "factor": factor}
    return rope | _yarn(checkpoint) if kind == "yarn" else rope


def _yarn(checkpoint: Checkpoint) -> Options:
    context = checkpoint.get(".context_length", Count)
    original = checkpoint.get(".rope.scaling.original_context_length", Count, context)
    return {
        "original_max_position_embeddings": original,
        "attention_factor": checkpoint.get(".rope.scaling.yarn_attn_factor", Positive, None),
        "beta_fast": checkpoint.get(".rope.scaling.yarn_beta_fast", Positive, None),
        "beta_slow": checkpoint.get(".rope.scaling.yarn_beta_slow", Positive, None),
        "truncate": checkpoint.get(".rope.scaling.yarn_truncate", bool, True),
    }


def _apply_rope_factors(checkpoint: Checkpoint, config: LlamaConfig) -> None:
    """The converter stores Llama 3's scaling as a divisor for each frequency."""
    stored = checkpoint.tensor(ROPE_FACTORS)
    factors = to_floats(stored.kind, stored.read()).flatten().tolist()
    pairs = zip(config.rope.frequencies, factors, strict=True)
    config.rope = config.rope._replace(frequencies=tuple(each / factor for each, factor in pairs))


OPTIONS = {
    "gpt2": _gpt2,
    "llama": _llama,
    "qwen2": _llama,
    "qwen3": _llama,
    "phi": _phi,
    "gemma3_text": _gemma3,
}
