"""Any torch device, running the reference ops one by one. It is the oracle for the other two."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from minivllm.errors import SettingsError
from minivllm.kernels import device_memory, interface
from minivllm.kernels.batch import BLOCK_SIZE, Batch
from minivllm.kernels.cache_spec import AttentionSpec, CacheGroup
from minivllm.kernels.interface import CheckedModel, Outcome, Run, TorchLayers, TorchStep
from minivllm.kernels.logit_ops import AdjustLogits, GatherLogprobs
from minivllm.kernels.noise import uniforms
from minivllm.kernels.reference.ops import ReferenceBatch, ReferenceOps
from minivllm.kernels.torch_pool import TorchKVPool

Forward = Callable[[ReferenceBatch], tuple[Tensor, Tensor | None]]


def sample_token(logits: Tensor, sample: np.void) -> int:
    """The sampler that the others are tested against: `kernels.noise`'s rule, the obvious way."""
    if sample["temperature"] == 0 or not logits.max().isfinite():
        return int(logits.argmax())
    logits = logits.cpu().double()
    weights = ((logits - logits.max()) / float(sample["temperature"])).exp()
    if 0 < sample["top_k"] < len(weights):
        weights[weights < weights.topk(int(sample["top_k"])).values[-1]] = 0
    if sample["top_p"] < 1:
        ranked = weights.sort(descending=True).values
        mass = ranked.cumsum(0)
        weights[weights < ranked[torch.searchsorted(mass, float(sample["top_p"]) * mass[-1])]] = 0
    weights[weights < sample["min_p"]] = 0
    waits = -torch.log1p(-torch.from_numpy(uniforms(int(sample["key"]), len(weights))))
    return int((waits / weights).argmin())


@dataclass
class ReferenceRunner:
    ops: ReferenceOps
    forward: Forward
    step: ReferenceBatch
    allowed: Tensor

    def start(self) -> Run:
        return interface.run_now(self._compute)

    def logits(self) -> Tensor:
        return self._logits.cpu()

    def progress(self) -> int:
        return self.ops.progress

    @torch.no_grad()
    def _compute(self) -> Outcome:
        batch = self.step.inputs
        self.ops.adapters = batch.adapters[: batch.row_count]
        hidden, logits = self.forward(self.step)
        states = hidden.cpu().numpy() if batch.pools else None
        if logits is None:
            return Outcome([], hidden=states)
        self._logits = logits
        masked = self._logits.masked_fill(~self.allowed, -torch.inf)
        not_finite = set(torch.where(~masked.amax(1).isfinite())[0].tolist())
        if batch.adjustments:
            rows, adjusted = AdjustLogits(batch.adjustments, masked.shape[1]).apply(masked)
            masked[rows] = adjusted
        tokens = list(map(sample_token, masked, batch.samples))
        gather = GatherLogprobs(batch.logprob_requests)
        gather.launch(self._logits, torch.tensor(tokens, device=masked.device), wait=True)
        return Outcome(tokens, gather.read(), states, not_finite=not_finite)


class ReferenceBackend:
    max_batch_size, max_batch_tokens = 32, 512
    step_patience = interface.SILENT_STEP_PATIENCE  # one product can take long
    cheap_rows = 8

    def __init__(self, place: torch.device) -> None:
        self.ops = ReferenceOps(place)
        self.place = place
        self.pool_on_host = place.type == "cpu"
        self.device_count = 1 if self.pool_on_host else torch.cuda.device_count()

    def describe(self) -> str:
        return f"{self.place}, reference backend"

    def kv_dtype(self, wanted: str, precision: str) -> str:
        if wanted not in ("auto", "fp32"):
            raise SettingsError("the reference backend has only kv_dtype = fp32")
        return "fp32"

    def numerics(self, precision: str, kv_dtype: str) -> str:
        return f"reference 1, {self.place.type}"

    def packing(self, quantized: bool) -> None:
        return None

    def self_check(self, model: CheckedModel) -> None:
        return None

    def use_threads(self, count: int) -> None:
        torch.set_num_threads(count)

    def free_memory(self, trial: Callable[[], object]) -> int:
        device_memory.release(self.place)
        reserve = 0 if self.pool_on_host else device_memory.TORCH_OPS_RESERVE
        return max(0, device_memory.free_bytes(self.place) - reserve)

    def spare_memory(self) -> int | None:
        return device_memory.free_bytes(self.place) if self.pool_on_host else None

    def block_bytes(self, group: CacheGroup) -> int:
        return 4 * (group.values_per_token * BLOCK_SIZE + sum(s.floats for s in group.states))

    def kv_pool(self, group: CacheGroup, blocks: int, max_length: int) -> TorchKVPool:
        if not (specs := group.attention):
            return TorchKVPool.of_states(group, blocks, self.place)
        size = (len(specs), 2, blocks, BLOCK_SIZE, specs[0].kv_heads, specs[0].head_size)
        return TorchKVPool(group, torch.empty(size, device=self.place), max_length)

    def bind(
        self, forward: Forward, batch: Batch, pools: Sequence[TorchKVPool], allowed: Tensor
    ) -> ReferenceRunner:
        step = ReferenceBatch(batch, pools)
        return ReferenceRunner(self.ops, forward, step, allowed.to(self.place))

    def torch_dtype(self, wanted: torch.dtype | None, stored: torch.dtype) -> torch.dtype:
        return wanted or torch.float32

    def bind_torch(
        self, layers: TorchLayers, batch: Batch, pools: Sequence[TorchKVPool], allowed: Tensor
    ) -> ReferenceRunner:
        def forward(step: ReferenceBatch) -> tuple[Tensor, Tensor]:
            def attend(qkv: Tensor, spec: AttentionSpec) -> Tensor:
                return self.ops.attention(step, qkv.float(), spec)

            indices = map(self.ops.indices, batch.indices())
            hidden, logits = layers.forward(TorchStep(attend, *indices))
            return hidden.float(), logits.float()

        return self.bind(forward, batch, pools, allowed)
