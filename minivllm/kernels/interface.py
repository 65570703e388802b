"""What a backend offers: ops for the layers, KV pools, and the device that runs a step."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from minivllm.kernels.batch import Batch
from minivllm.kernels.cache_spec import AttentionSpec, CacheGroup
from minivllm.kernels.ops import (
    ForwardBatch,
    GenericOps,
    H,
    Hidden,
    L,
    LinearWeight,
    N,
    NormWeight,
    V,
    VectorWeight,
)
from minivllm.wire.messages import Logprobs

FLOATS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
SILENT_STEP_PATIENCE = 120.0  # seconds, for a step that reports nothing until it has ended
MAX_RUNS = 2  # that may have started and not been waited for; also the scheduler's steps in flight


@dataclass(frozen=True)
class TorchStep:
    """A step's inputs for layers that are written in torch, on the backend's device."""

    attend: Callable[[Tensor, AttentionSpec], Tensor]  # as `Ops.attention`; call it layer by layer
    tokens: Tensor
    positions: Tensor
    selected: Tensor  # the rows whose last hidden state is needed
    logit_rows: Tensor  # for each sample, an index into `selected`


@dataclass(frozen=True)
class TorchLayers:
    forward: Callable[[TorchStep], tuple[Tensor, Tensor]]  # selected hidden states, and logits
    attention: list[AttentionSpec]
    hidden_size: int


@dataclass(frozen=True)
class Outcome:
    tokens: list[int]  # one for each sample
    logprobs: dict[int, Logprobs] = field(default_factory=dict)  # by sample
    hidden: NDArray[np.float32] | None = None  # the selected rows, if the batch pools
    padding: int = 0  # rows computed beyond the batch's
    seconds: float = 0  # on the device
    # Meaningless samples: an allowed token's raw logit is NaN, or the best one is infinite.
    not_finite: set[int] = field(default_factory=set)


@dataclass(frozen=True)
class Run:
    done: Callable[[], bool]
    wait: Callable[[], Outcome]


def run_now(compute: Callable[[], Outcome]) -> Run:
    """The `Run` of a backend that computes on the caller's thread."""
    began = time.perf_counter()
    outcome = replace(compute(), seconds=time.perf_counter() - began)
    return Run(lambda: True, lambda: outcome)


class Runner(Protocol):
    """A forward pass and its sampling, bound to one reusable `Batch`."""

    def start(self) -> Run:
        """Compute the batch as it stands now. The caller may refill it as soon as this returns."""

    def logits(self) -> Tensor:
        """The last run's logits, a row per sample."""

    def progress(self) -> int:
        """A count that rises while a run advances. Any thread may read it."""


class KVPool(Protocol):
    """What the layers of one cache group keep, in blocks of `BLOCK_SIZE` tokens."""

    def block(self, block: int) -> Tensor:
        """A view of all that a block holds."""

    def give_back(self, blocks: list[int]) -> None:
        """Return the memory of these unused blocks to the system, if that can be done."""

    def prefault(self, blocks_used: int) -> bool:
        """Touch a little of the memory past the blocks ever used. False if there is no need."""


class CheckedModel(NamedTuple):
    """A loaded model, as a self-check needs it. `rows` and `sequences` are a step's limits."""

    key: str  # differs between models whose kernels could
    bind: Callable[[Batch, Sequence[KVPool], Tensor], Runner]
    groups: list[CacheGroup]
    allowed: Tensor
    rows: int
    sequences: int
    length: int
    state_dir: Path


B = TypeVar("B")  # a step's batch, with the KV pools
P = TypeVar("P", bound=KVPool)


class GenericBackend(Protocol[B, H, L, N, V, P]):
    """A device: its limits, its memory, and running a model's ops on it."""

    # The defaults for the settings of these names.
    max_batch_size: int
    max_batch_tokens: int

    step_patience: float  # seconds that a run may take without its progress rising
    cheap_rows: int  # up to here, a step takes little longer than reading the weights
    place: torch.device
    device_count: int  # of its kind on this machine; workers are dealt out among them
    pool_on_host: bool  # whether the KV pool takes the host's memory

    @property
    def ops(self) -> GenericOps[B, H, L, N, V]: ...

    def describe(self) -> str:
        """For the log: the device, and whatever else decides the speed."""

    def kv_dtype(self, wanted: str, precision: str) -> str:
        """Settle the setting `kv_dtype` for a loaded model, or refuse it."""

    def numerics(self, precision: str, kv_dtype: str) -> str:
        """What decides the bits of keys and values, besides the weights. Snapshots carry it."""

    def packing(self, quantized: bool) -> str | None:
        """A name for `pack_linear`'s layout, if such weights are worth keeping in a file."""

    def self_check(self, model: CheckedModel) -> dict[str, str] | None:
        """Replace what fails on this device, and return the causes. None if there is no check."""

    def use_threads(self, count: int) -> None:
        """Compute with this many threads from the next run on."""

    def free_memory(self, trial: Callable[[], object]) -> int:
        """Bytes that a KV pool could take. `trial` binds a runner, to show what one needs."""

    def spare_memory(self) -> int | None:
        """Bytes that the host has left, if the pool is there. Any thread may call it."""

    def block_bytes(self, group: CacheGroup) -> int: ...

    def kv_pool(self, group: CacheGroup, blocks: int, max_length: int) -> P: ...

    def bind(
        self,
        forward: Callable[[B], tuple[H, H | None]],
        batch: Batch,
        pools: Sequence[P],
        allowed: Tensor,
    ) -> Runner:
        """`forward` returns selected hidden states and logits. Only `allowed` ids are sampled.

        An encoder has no logits, and so its batches may have no samples.
        """

    def torch_dtype(self, wanted: torch.dtype | None, stored: torch.dtype) -> torch.dtype:
        """The dtype for torch layers to compute in. Call it before making their pool."""

    def bind_torch(
        self, layers: TorchLayers, batch: Batch, pools: Sequence[P], allowed: Tensor
    ) -> Runner:
        """As `bind`, for layers that use nothing of the backend but its attention."""


Backend = GenericBackend[ForwardBatch, Hidden, LinearWeight, NormWeight, VectorWeight, KVPool]


def as_backend(backend: GenericBackend[B, H, L, N, V, P]) -> Backend:
    """Hide a backend's own types, once mypy has checked that its methods agree on them."""
    return cast(Backend, backend)
