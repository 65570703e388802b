"""What a manifest says of a model's layers: the switches of our decoder, or a config to borrow."""

from dataclasses import dataclass, field
from typing import Any, Literal

Rope = tuple[list[float], float]  # the frequencies, and the amplitude


@dataclass(frozen=True)
class DecoderSpec:
    architecture: str  # a key of `ARCHITECTURES`
    layers: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    context_length: int
    activation: Literal["gelu_tanh", "silu"]
    norm_epsilon: float
    tied_embedding: bool
    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
    head_bias: bool = False
    head_norms: bool = False  # on each query and key, before rope
    embedding_scale: float = 1.0
    attention_scale: float | None = None  # None: by the head's size
    windows: list[int] = field(default_factory=list)  # for each layer; 0, or none, is everything
    # None for learned positions. If there are two, the second is for the layers with a window.
    ropes: list[Rope] = field(default_factory=list)


@dataclass(frozen=True)
class TransformersConfig:
    """For a model that runs on transformers' own layers."""

    architecture: str
    reason: str  # why our decoder cannot run it
    config: str  # JSON
    parameters: int
    hidden_size: int
    vocab_size: int
    context_length: int
    tied_embedding: bool


def read_spec(fields: dict[str, Any]) -> DecoderSpec | TransformersConfig:
    return TransformersConfig(**fields) if "config" in fields else DecoderSpec(**fields)
