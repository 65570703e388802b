"""What a backend offers the decoder and the worker."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from torch import Tensor

from minivllm.kernels.batch import Batch

# Each backend has its own form of these; the decoder only hands them back.
Rows = Any  # activations: one row per token of the batch
Matrix = Any
Norm = Any
KVPool = Any

Activation = Literal["gelu_tanh", "silu"]
Forward = Callable[[Batch], Rows]


@dataclass(frozen=True)
class AttentionShape:
    layers: int
    heads: int
    kv_heads: int
    head_size: int


class Runner(Protocol):
    """A forward pass and its sampling, bound to one reusable `Batch`."""

    def run(self) -> list[int]:
        """Compute the batch as it stands now, and return a token for each of its draws."""

    def logits(self) -> Tensor:
        """The last run's logits, a row per draw."""

    def progress(self) -> int:
        """A count that rises while a run advances. Any thread may read it."""


class Kernels(Protocol):
    max_batch_tokens: int  # the default for the setting of that name
    steps_in_flight: int  # how many steps the scheduler may send before the first returns

    def describe(self) -> str:
        """For the log: the device, and whatever else decides the speed."""

    def matrix(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        """Take an [outputs, inputs] weight. A gated one has the gate's rows, then the values'."""

    def norm(self, weight: Tensor, bias: Tensor | None, epsilon: float, *, centred: bool) -> Norm:
        """Take the weights of a layer norm if `centred`, else of an RMS norm."""

    def free_memory(self) -> int:
        """Bytes that a KV pool could take now."""

    def block_bytes(self, shape: AttentionShape) -> int: ...

    def kv_pool(self, shape: AttentionShape, blocks: int, rope: Tensor | None) -> KVPool:
        """`rope` is [position, head_size]: each position's cosines, then its sines."""

    def warm_pool(self, pool: KVPool, blocks_used: int) -> bool:
        """Spend an idle moment on the blocks past those ever used. False if nothing is to do."""

    def embed(self, batch: Batch, tokens: Matrix, positions: Matrix | None) -> Rows: ...

    def normalize(self, x: Rows, norm: Norm) -> Rows: ...

    def linear(
        self,
        x: Rows,
        matrix: Matrix,
        activation: Activation | None = None,
        add_to: Rows | None = None,
    ) -> Rows:
        """`add_to` may be overwritten with the result."""

    def attend(self, batch: Batch, qkv: Rows, pool: KVPool, layer: int) -> Rows:
        """Rotate queries and keys, store keys and values, and attend causally over the pool."""

    def keep_drawn(self, batch: Batch, x: Rows) -> Rows:
        """Only the rows that a token is drawn from."""

    def bind(self, forward: Forward, batch: Batch, allowed: Tensor) -> Runner:
        """`allowed` is a boolean per logit: false for ids that must never be drawn."""
