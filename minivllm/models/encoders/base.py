"""What every encoder has: its sizes, its embeddings with their norm, and a stack of layers."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

from minivllm.errors import ModelError
from minivllm.kernels.cache_spec import EncoderAttentionSpec
from minivllm.kernels.ops import Activation, ForwardBatch, Hidden
from minivllm.layers.linear import embedding
from minivllm.layers.mixer import Mixer
from minivllm.layers.mlp import MLP
from minivllm.layers.norm import LayerNorm, RMSNorm
from minivllm.layers.weights import Parameter, Weights
from minivllm.models.causal_lm import DecoderLayer
from minivllm.models.config import ModelConfig
from minivllm.wire.messages.pooling import HeadLayer


class EncoderConfig(ModelConfig, kw_only=True):
    tokens_module: ClassVar[str] = "embeddings.word_embeddings"
    layer_norm_eps: float
    type_vocab_size: int = 0

    @classmethod
    def from_transformers(cls, hf: Any, **computed: Any) -> Self:
        heads = hf.num_attention_heads
        if heads > 0 and hf.hidden_size % heads:
            raise ModelError(f"config.json is not usable: {heads} heads do not divide hidden_size")
        fixed = {"num_key_value_heads": heads, "tie_word_embeddings": False}
        fixed["type_vocab_size"] = getattr(hf, "type_vocab_size", None) or None
        return super().from_transformers(hf, **fixed | computed)

    @classmethod
    def read_activation(cls, name: str) -> Activation:
        return "gelu" if name == "gelu" else super().read_activation(name)

    def encoder_spec(self, reach: int = 0) -> EncoderAttentionSpec:
        return EncoderAttentionSpec(
            self.num_attention_heads, self.head_dim, self.head_dim**-0.5, reach
        )

    def classifier(self, hf: Any) -> tuple[str, list[HeadLayer]]:
        """Return the pooling mode and the layers of the family's `ForSequenceClassification`."""
        return "cls", [
            HeadLayer("linear", "pooler.dense", self.hidden_size, True, "tanh"),
            HeadLayer("linear", "classifier", hf.num_labels, True),
        ]


class PostNormLayer:
    """The original transformer's block: each norm follows its residual sum."""

    def __init__(self, mixer: Mixer, mixer_norm: LayerNorm, mlp: MLP, mlp_norm: LayerNorm) -> None:
        self.mixer = mixer
        self._mixer_norm = mixer_norm
        self._mlp = mlp
        self._mlp_norm = mlp_norm

    def __call__(self, batch: ForwardBatch, x: Hidden) -> Hidden:
        x = self._mixer_norm(self.mixer(batch, x, residual=x))
        return self._mlp_norm(self._mlp(x, residual=x))


class Encoder:
    """A family's `__init__` calls this one, and then sets `embedding_norm` and `layers`."""

    embedding_norm: RMSNorm
    layers: Sequence[DecoderLayer]
    positions: Parameter | None = None  # learned, for a family with no rope
    final_norm: RMSNorm | None = None

    def __init__(self, config: EncoderConfig, weights: Weights) -> None:
        size = config.hidden_size
        self.precision = weights.source.precision_of(f"{config.tokens_module}.weight")
        self.numerics = ""
        self._ops = weights.ops
        self._tokens = embedding(weights, config.tokens_module, config.vocab_size, size)
        self._types = None
        if count := config.type_vocab_size:
            self._types = embedding(weights, "embeddings.token_type_embeddings", count, size)

    def forward(self, batch: ForwardBatch) -> tuple[Hidden, None]:
        """Return the selected rows' hidden states, and no logits."""
        positions, types = (
            each.data[0] if each else None for each in (self.positions, self._types)
        )
        x = self._ops.embed(batch, self._tokens.data[0], positions, types=types)
        x = self.embedding_norm(x)
        for layer in self.layers:
            x = layer(batch, x)
        return self.final_norm(x) if self.final_norm else x, None
