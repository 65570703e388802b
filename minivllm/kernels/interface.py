"""What a backend offers the decoder and the worker."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from minivllm.kernels.batch import Batch
from minivllm.wire.parts import Score

# Each backend has its own form of these; the decoder only hands them back.
Inputs = Any  # the batch
Rows = Any  # activations: one row per token of the batch
Matrix = Any
Norm = Any
KVPool = Any

Activation = Literal["gelu_tanh", "silu"]
Forward = Callable[[Inputs, KVPool], tuple[Rows, Rows]]  # kept hidden states, and draws' logits

# Gives the matrix or norm of this name. It calls the function only if it has none stored.
Recall = Callable[[str, Callable[[], Any]], Any]
Model = TypeVar("Model")

GPU_STEP_PATIENCE = 120.0  # seconds; a GPU reports nothing until its step has ended
MAX_RUNS = 2  # that may have started and not been waited for
CPU_PREFIX_CACHE_MB = 2048  # the memory of a CPU machine is not ours alone


@dataclass(frozen=True)
class AttentionShape:
    layers: int
    heads: int
    kv_heads: int
    head_size: int

    @property
    def token_values(self) -> int:
        """The numbers that the pool holds for one token."""
        return self.layers * 2 * self.kv_heads * self.head_size


@dataclass(frozen=True)
class Outcome:
    tokens: list[int]  # one for each draw
    scores: dict[int, Score] = field(default_factory=dict)  # by draw
    hidden: NDArray[np.float32] | None = None  # the kept rows, if the batch pools
    padding: int = 0  # rows computed beyond the batch's
    seconds: float = 0  # on the device


@dataclass(frozen=True)
class Run:
    done: Callable[[], bool]
    wait: Callable[[], Outcome]


def read_afresh(_: str, read: Callable[[], Any]) -> Any:
    """The `Recall` of a backend that has no weights stored."""
    return read()


def run_now(compute: Callable[[], Outcome]) -> Run:
    """For a backend that computes on the caller's thread."""
    began = time.perf_counter()
    outcome = replace(compute(), seconds=time.perf_counter() - began)
    return Run(lambda: True, lambda: outcome)


class Runner(Protocol):
    """A forward pass and its sampling, bound to one reusable `Batch`."""

    def start(self) -> Run:
        """Compute the batch as it stands now. The caller may refill it as soon as this returns."""

    def logits(self) -> Tensor:
        """The last run's logits, a row per draw."""

    def progress(self) -> int:
        """A count that rises while a run advances. Any thread may read it."""


class Kernels(Protocol):
    # The defaults for the settings of these names.
    max_batch_size: int
    max_batch_tokens: int
    prefix_cache_mb: int | None

    steps_in_flight: int  # how many steps the scheduler may send before the first returns
    step_patience: float  # seconds that a run may take without its progress rising

    def describe(self) -> str:
        """For the log: the device, and whatever else decides the speed."""

    def numerics(self) -> str:
        """What decides the bits of keys and values, besides the weights. Snapshots carry it."""

    def use_threads(self, count: int) -> None:
        """From the next run on."""

    def load_weights(self, key: str, build: Callable[[Recall], Model]) -> Model:
        """`key` names the weights, for a backend that stores them. It may call `build` twice."""

    def matrix(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        """Take an [outputs, inputs] weight. A gated one has the gate's rows, then the values'."""

    def norm(self, weight: Tensor, bias: Tensor | None, epsilon: float, *, centred: bool) -> Norm:
        """Take the weights of a layer norm if `centred`, else of an RMS norm."""

    def free_memory(self, trial: Callable[[], object]) -> int:
        """Bytes that a KV pool could take. `trial` binds a runner, to show what one needs."""

    def release_memory(self) -> None:
        """Give back what can be spared, after a step ran out."""

    def gpu_memory(self) -> dict[str, int] | None:
        """For the statistics. Any thread may call it."""

    def spare_memory(self) -> int | None:
        """Bytes that the host has left, if the pool is there. Any thread may call it."""

    def block_bytes(self, shape: AttentionShape) -> int: ...

    def kv_pool(self, shape: AttentionShape, blocks: int, rope: Tensor | None) -> KVPool:
        """`rope` is [position, head_size]: each position's cosines, then its sines."""

    def pool_block(self, pool: KVPool, block: int) -> Tensor:
        """A view of all that this block holds."""

    def give_back(self, pool: KVPool, blocks: list[int]) -> None:
        """Let the system have the memory of these unused blocks, if that can be done."""

    def warm_pool(self, pool: KVPool, blocks_used: int) -> bool:
        """Spend an idle moment on the blocks past those ever used. False if nothing is to do."""

    def embed(self, inputs: Inputs, tokens: Matrix, positions: Matrix | None) -> Rows: ...

    def normalize(self, x: Rows, norm: Norm) -> Rows: ...

    def linear(
        self,
        x: Rows,
        matrix: Matrix,
        activation: Activation | None = None,
        add_to: Rows | None = None,
    ) -> Rows:
        """`add_to` may be overwritten with the result."""

    def attend(self, inputs: Inputs, qkv: Rows, pool: KVPool, layer: int) -> Rows:
        """Rotate queries and keys, store keys and values, and attend causally over the pool."""

    def keep(self, inputs: Inputs, x: Rows) -> Rows:
        """Only the rows that the batch keeps."""

    def keep_drawn(self, inputs: Inputs, kept: Rows) -> Rows:
        """Of the kept rows, one for each draw."""

    def bind(self, forward: Forward, batch: Batch, pool: KVPool, allowed: Tensor) -> Runner:
        """`allowed` is a boolean per logit: false for ids that must never be drawn."""
