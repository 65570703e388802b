"""The sizes that every family has, read from transformers' config and kept in the manifest."""

import math
from typing import Any, ClassVar, Self

import msgspec
import torch

from minivllm.errors import ModelError
from minivllm.kernels.cache_spec import AttentionSpec, Rope
from minivllm.kernels.ops import Activation

FULL, SLIDING = "full_attention", "sliding_attention"  # of `layer_types`


class Unsupported(Exception):
    """Our layers lack this feature, though transformers' layers may still run it."""


class ModelConfig(msgspec.Struct, kw_only=True):
    """A family adds its own fields, and reads them in `from_transformers`."""

    activation_key: ClassVar[str] = "hidden_act"  # in transformers' config
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    activation: Activation
    tie_word_embeddings: bool = False

    @classmethod
    def from_transformers(cls, hf: Any, **computed: Any) -> Self:
        """Take each field that is not `computed` from the attribute of its name."""
        found = {name: getattr(hf, name, None) for name in cls.__struct_fields__}
        found["activation"] = cls.read_activation(getattr(hf, cls.activation_key))
        found |= {"head_dim": _head_dim(hf)} | computed
        config = msgspec.convert({k: v for k, v in found.items() if v is not None}, cls)
        for name, value in found.items():
            if type(value) is int and value < 1:
                raise ModelError(f"config.json is not usable: it gives {name} = {value}")
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        if heads % kv_heads:
            raise ModelError(f"{heads} heads cannot share {kv_heads} KV heads evenly")
        return config

    @classmethod
    def read_activation(cls, name: str) -> Activation:
        if name in ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"):
            return "gelu_tanh"
        if name in ("silu", "swish"):
            return "silu"
        raise Unsupported(f"the activation {name!r}")

    def for_length(self, length: int) -> Self:
        """The config for serving sequences of at most `length` tokens."""
        return self

    @property
    def numerics(self) -> str:
        """What `for_length` chose, if that changes keys and values. It ends a numerics key."""
        return ""

    def attention_spec(
        self, layer: int, rope: Rope | None = None, window: int = 0, scale: float = 0
    ) -> AttentionSpec:
        heads = (self.num_attention_heads, self.num_key_value_heads, self.head_dim)
        return AttentionSpec(layer, *heads, scale or 1 / math.sqrt(self.head_dim), window, 0, rope)


def read_windows(hf: Any) -> list[int]:
    """Each layer's sliding window, or 0 for full attention."""
    size = getattr(hf, "sliding_window", None) or 0
    kinds = getattr(hf, "layer_types", None) or [SLIDING] * hf.num_hidden_layers
    if others := set(kinds) - {FULL, SLIDING}:
        raise Unsupported(f"layers of the type {min(others)!r}")
    return [size if kind == SLIDING else 0 for kind in kinds]


def read_rope(hf: Any, layer_type: str | None = None, part: float = 1, length: int = 0) -> Rope:
    """The rope over the first `part` of each head. Longrope needs the sequences' `length`."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS  # slow, and no worker needs it

    rope = hf.rope_parameters[layer_type] if layer_type else hf.rope_parameters
    kind = rope["rope_type"]
    size = int(_head_dim(hf) * part)
    # A proportional rope spans the head, and gives frequencies of 0 to the part that stays.
    stated = 1 if kind == "proportional" else rope.get("partial_rotary_factor", 1)
    if not size or size % 2 or stated != part:
        raise Unsupported("rope over this part of a head")
    if kind in ("default", "dynamic"):  # dynamic begins past the context
        exponents = torch.arange(0, size, 2, dtype=torch.float32) / size
        return Rope(tuple((1 / rope["rope_theta"] ** exponents).tolist()), 1.0)
    if kind not in ("linear", "llama3", "yarn", "proportional") and not (
        kind == "longrope" and length
    ):
        raise Unsupported(f"the rope scaling {kind!r}")
    frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](hf, seq_len=length, layer_type=layer_type)
    return Rope(tuple(frequencies.tolist()), float(amplitude))


def _head_dim(hf: Any) -> int:
    return int(getattr(hf, "head_dim", 0) or hf.hidden_size // hf.num_attention_heads)
