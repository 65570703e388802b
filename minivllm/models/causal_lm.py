"""What every decoder has around its layers: an embedding, a final norm and an LM head."""

from collections.abc import Sequence
from typing import Protocol

from minivllm.kernels.ops import ForwardBatch, Hidden
from minivllm.layers.linear import embedding
from minivllm.layers.mixer import Mixer
from minivllm.layers.norm import RMSNorm
from minivllm.layers.weights import Parameter, Weights
from minivllm.models.config import ModelConfig


class DecoderLayer(Protocol):
    @property
    def mixer(self) -> Mixer: ...

    def __call__(self, batch: ForwardBatch, x: Hidden) -> Hidden: ...


class CausalLM:
    """A family's `__init__` calls this one, and then sets `layers` and `norm`."""

    layers: Sequence[DecoderLayer]
    norm: RMSNorm
    positions: Parameter | None = None  # learned, for a family with no rope
    embedding_scale = 1.0

    def __init__(
        self, config: ModelConfig, weights: Weights, tokens: str = "embed_tokens", bias: str = ""
    ) -> None:
        """`tokens` names the embedding, and `bias` the LM head's bias if it has one."""
        shape = config.vocab_size, config.hidden_size
        self.precision = weights.source.precision_of(f"{tokens}.weight")
        self.numerics = config.numerics
        self._ops = weights.ops
        self._tokens = embedding(weights, tokens, *shape)
        head = tokens if config.tie_word_embeddings else "lm_head"
        self._head = embedding(weights, head, *shape, bias)

    def forward(self, batch: ForwardBatch) -> tuple[Hidden, Hidden]:
        """Cache the batch's keys and values. Return the selected hidden states, and the logits."""
        positions = self.positions.data[0] if self.positions else None
        x = self._ops.embed(batch, self._tokens.data[0], positions, self.embedding_scale)
        x = self.norm(self.run_layers(batch, self._ops.merge_embeddings(batch, x)))
        return x, self.logits(self._ops.select_logit_rows(batch, x))

    def run_layers(self, batch: ForwardBatch, x: Hidden) -> Hidden:
        for layer in self.layers:
            x = layer(batch, x)
        return x

    def logits(self, x: Hidden) -> Hidden:
        return self._ops.linear(x, self._head.data[0])
