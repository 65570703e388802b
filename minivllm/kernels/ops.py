"""The operations that layers are made of, which each backend implements."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, NewType, Protocol, TypeVar

from torch import Tensor

from minivllm.kernels.cache_spec import AttentionSpec, ConvSpec, EncoderAttentionSpec, RecurrentSpec
from minivllm.kernels.quantized import Quantized
from minivllm.kernels.weight_file import Fields

# "swiglu_oai" is gpt-oss's, for a gated layer only: with the gate cut at SWIGLU_LIMIT, and the
# value at either sign of it, it gives gate * sigmoid(SWIGLU_ALPHA * gate) * (value + 1).
Activation = Literal["gelu", "gelu_tanh", "silu", "sigmoid", "swiglu_oai"]
SWIGLU_ALPHA, SWIGLU_LIMIT = 1.702, 7.0
MAX_ADAPTERS, MAX_RANK = 256, 512  # of LoRA: slots run from 1 to MAX_ADAPTERS


@dataclass(frozen=True)
class ExpertsSpec:
    """A mixture: each row goes to the `top_k` experts of highest logit, the lower one in a tie."""

    count: int
    top_k: int
    activation: Activation
    normalize: bool = True  # whether the softmax that weighs them is over the chosen ones alone


class LowRank(NamedTuple):
    """What LoRA adds to some outputs of a linear layer: x @ down.T @ up.T. The rank may be 0."""

    down: Tensor  # [rank, inputs], in float32 or float16
    up: Tensor  # [outputs, rank], likewise


B_in = TypeVar("B_in", contravariant=True)  # a step's batch, with the KV pools
H = TypeVar("H")  # hidden states, a row per token
L = TypeVar("L")  # a linear layer's weight
N = TypeVar("N")  # a norm's weight
V = TypeVar("V")  # any other weights, in float32


class GenericOps(Protocol[B_in, H, L, N, V]):
    """A `residual` is added to the result, and may be overwritten."""

    def pack_linear(
        self, weight: Tensor | Quantized, bias: Tensor | None, gated: bool, experts: int = 1
    ) -> Fields:
        """Lay out an [outputs, inputs] weight. A gated one has the gate's rows first.

        The weights of `experts` lie one under another, and so do their biases.
        """

    def load_linear(self, packed: Fields) -> L:
        """Put on the device what `pack_linear` returned, now or on an earlier start."""

    def count_outputs(self, weight: L) -> int:
        """The rows of the matrix that was packed, a gate's included."""

    def set_adapter(self, weight: L, slot: int, updates: Sequence[LowRank]) -> None:
        """From now on `linear` adds these, side by side, for the rows that have this slot.

        Every slot has the same widths. A pass that was bound before a weight's first adapter must
        be bound again. No run may be under way.
        """

    def load_norm(self, weight: Tensor, bias: Tensor | None, eps: float, centred: bool) -> N:
        """The weights of a layer norm if `centred`, else of an RMS norm."""

    def load_vector(self, values: Tensor) -> V: ...

    def embed(
        self,
        batch: B_in,
        tokens: L,
        positions: L | None = None,
        scale: float = 1,
        types: L | None = None,
    ) -> H:
        """Each token's row of `tokens` times `scale`, plus those of its position and its type."""

    def merge_embeddings(self, batch: B_in, x: H) -> H:
        """Overwrite the rows whose embeddings the batch gives."""

    def norm(self, x: H, weight: N, residual: H | None = None) -> H: ...

    def norm_heads(self, x: H, weight: N, head_size: int) -> H:
        """Normalize each head that `weight` spans, perhaps in place. Later columns stay."""

    def linear(
        self, x: H, weight: L, activation: Activation | None = None, residual: H | None = None
    ) -> H: ...

    def concat(self, parts: Sequence[H]) -> H:
        """Join the parts side by side."""

    def columns(self, x: H, start: int, width: int) -> H:
        """A view of some columns. It cannot be a `residual`."""

    def scale(self, x: H, factor: float, residual: H | None = None) -> H: ...

    def gate(
        self, x: H, gate: H, activation: Activation | None = None, residual: H | None = None
    ) -> H:
        """x * activation(gate). A gate of one column serves all of x's."""

    def soft_cap(self, x: H, cap: float) -> H:
        """cap * tanh(x / cap), perhaps in place."""

    def attention(self, batch: B_in, qkv: H, spec: AttentionSpec, sinks: V | None = None) -> H:
        """Apply rope, store the keys and values, and attend causally over the pool.

        `sinks` has a score for each head, which joins its softmax and has no value.
        """

    def encoder_attention(
        self,
        batch: B_in,
        qkv: H,
        spec: EncoderAttentionSpec,
        rope: V | None = None,
        distance_bias: V | None = None,
    ) -> H:
        """Attend within each span, which must start at position 0. `qkv` may be overwritten.

        `rope` is a `Rope.table` for whole heads. `distance_bias` is [heads, 2 * MAX_DISTANCE + 1],
        and is added to the scores: its middle is for a key at the query's own position.
        """

    def experts(
        self,
        x: H,
        logits: H,
        weights: tuple[L, L],
        spec: ExpertsSpec,
        scales: V | None = None,
        residual: H | None = None,
    ) -> H:
        """The weighted sum of each row's gated MLPs. `scales` has a further factor for each."""

    def causal_conv(
        self, batch: B_in, x: H, weight: V, spec: ConvSpec, activation: Activation | None = None
    ) -> H:
        """`weight` is [taps + 1, channels]: the oldest input's first, and the bias last."""

    def linear_attention(self, batch: B_in, qkv: H, gates: H, weight: V, spec: RecurrentSpec) -> H:
        """Return query @ state. `weight` is [3, heads]: A, dt's bias, and D.

        `gates` ends with each head's dt. With step = softplus(dt + bias), decay = exp(A * step).
        ssm: update = step * value, and D * value is added to the result.
        delta: `gates` begins with each head's b, and update = sigmoid(b) * (value - key @ the
        decayed state). Keys are first scaled to length 1, and queries to key_size ** -0.5.
        """

    def select_hidden(self, batch: B_in, x: H) -> H:
        """The rows that are sampled from, scored or pooled. A later `linear` takes only those."""

    def select_logit_rows(self, batch: B_in, selected: H) -> H:
        """Of the selected rows, one for each sample."""


# Layers run on any backend, so they see its types as these handles, and only hand them back.
ForwardBatch = NewType("ForwardBatch", object)
Hidden = NewType("Hidden", object)
LinearWeight = NewType("LinearWeight", object)
NormWeight = NewType("NormWeight", object)
VectorWeight = NewType("VectorWeight", object)
Ops = GenericOps[ForwardBatch, Hidden, LinearWeight, NormWeight, VectorWeight]
