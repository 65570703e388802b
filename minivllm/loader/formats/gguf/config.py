"""Read a GGUF file's metadata as the fields of its family's `ModelConfig`.

Neither torch nor transformers is imported, since that would add seconds to the first start.
"""

import re
from typing import Any

from minivllm.errors import ModelError
from minivllm.loader.formats.gguf.architectures import (
    ARCHITECTURES,
    Count,
    Positive,
    attention_heads,
    unsupported,
)
from minivllm.loader.formats.gguf.checkpoint import Checkpoint
from minivllm.loader.formats.gguf.rope import DEFAULT_THETA, plain_frequencies, read_rope

Fields = dict[str, Any]
GEMMA_WINDOW_PERIOD = 6  # five layers with a window, then one without
GEMMA_27B_LAYERS = 62  # the one size whose attention scale is not its head's; the file does not say


def read_config(checkpoint: Checkpoint) -> Fields:
    """Return a manifest's `decoder`."""
    if not checkpoint.get(".attention.causal", bool, True):
        raise unsupported(checkpoint, "attention in both directions")
    heads = attention_heads(checkpoint)
    if heads.queries % heads.keys or not heads.size:
        raise ModelError(f"{checkpoint.path} has unusable sizes for attention: {heads}")
    model_type = ARCHITECTURES[checkpoint.architecture].model_type
    layers = checkpoint.get(".block_count", Count)
    return {
        "architecture": model_type,
        "vocab_size": checkpoint.tensor("token_embd.weight").shape[0],
        "hidden_size": checkpoint.get(".embedding_length", Count),
        "intermediate_size": checkpoint.tensor(f"blk.{layers - 1}.ffn_up.weight").shape[0],
        "num_hidden_layers": layers,
        "num_attention_heads": heads.queries,
        "num_key_value_heads": heads.keys,
        "head_dim": heads.size,
        "max_position_embeddings": checkpoint.get(".context_length", Count),
        "tie_word_embeddings": "output.weight" not in checkpoint.tensors,
        **FAMILY_FIELDS[model_type](checkpoint),
    }


def _gpt2(checkpoint: Checkpoint) -> Fields:
    epsilon = checkpoint.get(".attention.layer_norm_epsilon", Positive)
    return {"activation": "gelu_tanh", "layer_norm_epsilon": epsilon}


def _phi(checkpoint: Checkpoint) -> Fields:
    return {
        "activation": "gelu_tanh",
        "layer_norm_eps": checkpoint.get(".attention.layer_norm_epsilon", Positive),
        "rope": read_rope(checkpoint),
    }


def _llama(checkpoint: Checkpoint) -> Fields:
    names = " ".join(checkpoint.tensors)
    return {
        "activation": "silu",
        "rms_norm_eps": checkpoint.get(".attention.layer_norm_rms_epsilon", Positive),
        "rope": read_rope(checkpoint),
        "attention_bias": bool(re.search(r"attn_\w+\.bias", names)),
        "mlp_bias": bool(re.search(r"ffn_\w+\.bias", names)),
    }


def _qwen(checkpoint: Checkpoint) -> Fields:
    return _llama(checkpoint) | {"windows": [0] * checkpoint.get(".block_count", Count)}


def _gemma3(checkpoint: Checkpoint) -> Fields:
    if checkpoint.get(".final_logit_softcapping", float, 0):
        raise unsupported(checkpoint, "soft-capping")
    heads = attention_heads(checkpoint)
    windows = _gemma3_windows(checkpoint)
    theta = checkpoint.get(".rope.freq_base_swa", Positive, DEFAULT_THETA)
    local_rope = (plain_frequencies(theta, heads.size).tolist(), 1.0)
    width = checkpoint.get(".embedding_length", Count) // heads.queries
    return {
        "activation": "gelu_tanh",
        "rms_norm_eps": checkpoint.get(".attention.layer_norm_rms_epsilon", Positive),
        "query_pre_attn_scalar": width if len(windows) == GEMMA_27B_LAYERS else heads.size,
        "windows": windows,
        "layer_types": ["sliding_attention" if size else "full_attention" for size in windows],
        "ropes": {"full_attention": read_rope(checkpoint), "sliding_attention": local_rope},
    }


def _gemma3_windows(checkpoint: Checkpoint) -> list[int]:
    layers = checkpoint.get(".block_count", Count)
    size = checkpoint.get(".attention.sliding_window", int, 0)
    local = checkpoint.get(".attention.sliding_window_pattern", int | list[int | bool], None)
    if not isinstance(local, list):
        period = GEMMA_WINDOW_PERIOD if local is None else local
        local = [not period or (layer + 1) % period for layer in range(layers)]
    if len(local) != layers:
        raise ModelError(f"{checkpoint.path} has a window pattern for {len(local)} layers")
    return [size if each else 0 for each in local]


FAMILY_FIELDS = {
    "gpt2": _gpt2,
    "llama": _llama,
    "qwen2": _qwen,
    "qwen3": _qwen,
    "phi": _phi,
    "gemma3_text": _gemma3,
}
