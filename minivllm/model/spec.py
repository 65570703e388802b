"""The numbers and switches that configure the decoder."""

from dataclasses import dataclass
from typing import Literal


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
    attention_bias: bool
    mlp_bias: bool
    rope_frequencies: list[float] | None = None  # None: learned position embeddings
    rope_amplitude: float = 1.0
