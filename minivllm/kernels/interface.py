"""What a backend offers the decoder and the worker."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from minivllm.kernels.batch import Batch
from minivllm.kernels.quantized import Quantized
from minivllm.wire.messages import Logprobs

# Each backend has its own form of these; the decoder only hands them back.
Inputs = Any  # the batch
Hidden = Any  # activations: one row per token of the batch
LinearWeight = Any
Norm = Any
KVPool = Any

Activation = Literal["gelu_tanh", "silu"]
Forward = Callable[[Inputs, KVPool], tuple[Hidden, Hidden]]  # kept hidden states, and draws' logits

# Gives the matrix or norm of this name. It calls the function only if it has none stored.
Recall = Callable[[str, Callable[[], Any]], Any]
Model = TypeVar("Model")

SILENT_STEP_PATIENCE = 120.0  # seconds, for a step that reports nothing until it has ended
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
class Attention:
    """How one layer attends."""

    layer: int
    scale: float
    window: int = 0  # the positions that a query sees, its own included; 0 is all
    softcap: float = 0  # scores become softcap * tanh(score / softcap)
    rope: int = 0  # which of the pool's, if it has any


@dataclass(frozen=True)
class TorchStep:
    """A step, for layers that are written in torch. Its tensors are on the backend's device."""

    attend: Callable[[Tensor, Attention], Tensor]  # as `Backend.attend`; call it layer by layer
    tokens: Tensor
    positions: Tensor
    selected: Tensor  # rows
    logit_rows: Tensor  # for each draw, an index into `selected`


@dataclass(frozen=True)
class TorchLayers:
    forward: Callable[[TorchStep], tuple[Tensor, Tensor]]  # returns what a `Forward` does
    attention: list[Attention]
    hidden_size: int


@dataclass(frozen=True)
class Outcome:
    tokens: list[int]  # one for each draw
    logprobs: dict[int, Logprobs] = field(default_factory=dict)  # by draw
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


class Backend(Protocol):
    # The defaults for the settings of these names.
    max_batch_size: int
    max_batch_tokens: int
    prefix_cache_mb: int | None

    steps_in_flight: int  # how many steps the scheduler may send before the first returns
    step_patience: float  # seconds that a run may take without its progress rising
    cheap_rows: int  # up to here, a step takes little longer than reading the weights
    place: torch.device

    def describe(self) -> str:
        """For the log: the device, and whatever else decides the speed."""

    def numerics(self) -> str:
        """What decides the bits of keys and values, besides the weights. Snapshots carry it."""

    def use_threads(self, count: int) -> None:
        """From the next run on."""

    def load_weights(self, key: str, build: Callable[[Recall], Model]) -> Model:
        """`key` names the weights, for a backend that stores them. It may call `build` twice."""

    def matrix(
        self, weight: Tensor | Quantized, bias: Tensor | None = None, *, gated: bool = False
    ) -> LinearWeight:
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

    def kv_pool(self, shape: AttentionShape, blocks: int, ropes: list[Tensor]) -> KVPool:
        """A rope has each position's cosines, then its sines. It turns that much of a head."""

    def pool_block(self, pool: KVPool, block: int) -> Tensor:
        """A view of all that this block holds."""

    def give_back(self, pool: KVPool, blocks: list[int]) -> None:
        """Let the system have the memory of these unused blocks, if that can be done."""

    def warm_pool(self, pool: KVPool, blocks_used: int) -> bool:
        """Spend an idle moment on the blocks past those ever used. False if nothing is to do."""

    def embed(
        self, inputs: Inputs, tokens: LinearWeight, positions: LinearWeight | None, scale: float = 1
    ) -> Hidden:
        """`scale` multiplies the tokens' rows."""

    def normalize(self, x: Hidden, norm: Norm, add_to: Hidden | None = None) -> Hidden:
        """`add_to` may be overwritten with the result."""

    def normalize_heads(self, qkv: Hidden, norm: Norm, shape: AttentionShape) -> Hidden:
        """Each query and key by itself, perhaps in place. `norm` has weights for them all."""

    def linear(
        self,
        x: Hidden,
        matrix: LinearWeight,
        activation: Activation | None = None,
        add_to: Hidden | None = None,
    ) -> Hidden:
        """`add_to` may be overwritten with the result."""

    def attend(self, inputs: Inputs, qkv: Hidden, pool: KVPool, how: Attention) -> Hidden:
        """Rotate queries and keys, store keys and values, and attend causally over the pool."""

    def select_hidden(self, inputs: Inputs, x: Hidden) -> Hidden:
        """Only the rows that the batch keeps."""

    def select_logit_rows(self, inputs: Inputs, selected: Hidden) -> Hidden:
        """Of the kept rows, one for each draw."""

    def bind(self, forward: Forward, batch: Batch, pool: KVPool, allowed: Tensor) -> Runner:
        """`allowed` is a boolean per logit: false for ids that must never be drawn."""

    def torch_dtype(self, wanted: torch.dtype | None, stored: torch.dtype) -> torch.dtype:
        """What torch layers are to compute in. Call it before making their pool."""

    def bind_torch(
        self, layers: TorchLayers, batch: Batch, pool: KVPool, allowed: Tensor
    ) -> Runner:
        """As `bind`, for layers that use nothing of the backend but its attention."""
