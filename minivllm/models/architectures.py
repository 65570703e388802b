"""The table of architectures: how each one's config and tensor names map onto our decoder."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from minivllm.models import configs
from minivllm.models.spec import DecoderSpec


@dataclass(frozen=True)
class Architecture:
    """Names lack their ".weight" or ".bias". Several names in a tuple are stacked into one."""

    read_config: Callable[[Any], DecoderSpec]  # from a transformers config
    prefixes: tuple[str, ...]  # checkpoints come with and without each
    embedding: str
    positions: str | None
    layer: str
    attention_norm: str
    qkv: tuple[str, ...]
    attention_out: str
    mlp_norm: str | None  # None: the MLP runs beside attention, on the same input
    mlp_in: tuple[str, ...]  # two names: the gate, then the values
    mlp_out: str
    final_norm: str
    head: str = "lm_head"
    head_norms: tuple[str, str] = ("self_attn.q_norm", "self_attn.k_norm")  # if the spec has them
    after_attention_norm: str | None = None  # before the residual is added, as is the next
    after_mlp_norm: str | None = None
    layer_norm: bool = False  # centred and with a bias, not RMS
    norm_offset: float = 0  # added to every norm's weights
    transposed: bool = False  # a layer's matrices are stored as [inputs, outputs]


_GPT2 = Architecture(
    read_config=configs.gpt2,
    prefixes=("transformer.",),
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
)
_LLAMA = Architecture(
    read_config=configs.llama,
    prefixes=("model.",),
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
)
_PHI = replace(
    _LLAMA,
    read_config=configs.phi,
    attention_out="self_attn.dense",
    mlp_norm=None,
    mlp_in=("mlp.fc1",),
    mlp_out="mlp.fc2",
    final_norm="final_layernorm",
    head_norms=("self_attn.q_layernorm", "self_attn.k_layernorm"),
    layer_norm=True,
)
_GEMMA3 = replace(
    _LLAMA,
    read_config=configs.gemma3_text,
    prefixes=("model.", "language_model.", "model."),
    after_attention_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    after_mlp_norm="post_feedforward_layernorm",
    norm_offset=1,
)

# By the `model_type` of config.json.
ARCHITECTURES = {
    "gpt2": _GPT2,
    "llama": _LLAMA,
    "mistral": replace(_LLAMA, read_config=configs.mistral),
    "qwen2": replace(_LLAMA, read_config=configs.qwen2),
    "qwen3": replace(_LLAMA, read_config=configs.qwen3),
    "phi": _PHI,
    "gemma3_text": _GEMMA3,
    "gemma3": replace(_GEMMA3, read_config=configs.gemma3),
}
