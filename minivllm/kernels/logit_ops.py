"""Logits adjustment and logprobs in torch, for the backends whose logits are tensors.

Each class copies what it needs from the batch when it is made, and then never waits for the device.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from minivllm.kernels.batch import LogitsAdjustment, LogprobsRequest
from minivllm.wire.messages import Logprobs


def _to_device_of(tensor: Tensor, array: NDArray[Any]) -> Tensor:
    host = torch.from_numpy(array)
    return host.pin_memory().to(tensor.device, non_blocking=True) if tensor.is_cuda else host


def _adjusted(logits: Tensor, penalties: Tensor, shifts: Tensor) -> Tensor:
    return torch.where(logits > 0, logits / penalties, logits * penalties) + shifts


class _Pending:
    """The penalties of tokens that are still on the device, with the bits that the host's have."""

    def __init__(self, each: list[LogitsAdjustment], vocabulary: int) -> None:
        rows = {row: one.pending for row, one in enumerate(each) if one.pending}
        self._vocabulary = vocabulary
        self._places = np.array([(row, one.sample) for row, one in rows.items()])
        self._changes = np.array([(p.penalty, p.shifts[-1]) for p in rows.values()], np.float32)
        self._shifts = np.concatenate(
            [o.pending.shifts[:-1] if o.pending else o.shifts for o in each]
        )

    def apply(
        self, logits: Tensor, previous: Tensor, offsets: Tensor, penalties: Tensor, shifts: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Adjust each as a token that is new to its sequence. Return what holds if it is not."""
        rows, samples = _to_device_of(logits, self._places).unbind(1)
        penalty, shift = _to_device_of(logits, self._changes).unbind(1)
        own = rows * self._vocabulary + previous[samples]
        logits.view(-1)[own] = _adjusted(logits.view(-1)[own], penalty, shift)
        owners = offsets // self._vocabulary
        is_own = own.new_full([len(logits)], -1).index_copy(0, rows, own)[owners] == offsets
        by_owner = penalty.new_ones(len(logits)).index_copy(0, rows, penalty)[owners]
        if_own = _to_device_of(logits, self._shifts)
        return by_owner.where(is_own, penalties), if_own.where(is_own, shifts)


class AdjustLogits:
    def __init__(self, by_sample: dict[int, LogitsAdjustment], vocabulary: int) -> None:
        each = list(by_sample.values())
        self._samples = np.array(list(by_sample))
        offsets = [row * vocabulary + one.tokens.astype(np.int64) for row, one in enumerate(each)]
        self._offsets = np.concatenate(offsets)
        self._penalties = np.concatenate([one.penalties for one in each])
        self._shifts = np.concatenate([one.shifts for one in each])
        self._pending = _Pending(each, vocabulary) if any(one.pending for one in each) else None
        self._masks = None
        if any(one.mask is not None for one in each):
            anything = np.full(-(-vocabulary // 32), -1, np.int32)
            self._masks = np.stack([anything if one.mask is None else one.mask for one in each])

    @property
    def has_pending(self) -> bool:
        return self._pending is not None

    def apply(self, all_logits: Tensor, previous: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the adjusted samples' indices, and an adjusted float32 copy of their logits.

        `previous` has the tokens of the run before, if `has_pending`.
        """
        samples, offsets, penalties, shifts = (
            _to_device_of(all_logits, array)
            for array in (self._samples, self._offsets, self._penalties, self._shifts)
        )
        logits = all_logits[samples].float()
        old = logits.view(-1)[offsets]
        if self._pending and previous is not None:
            penalties, shifts = self._pending.apply(logits, previous, offsets, penalties, shifts)
        logits.view(-1)[offsets] = _adjusted(old, penalties, shifts)
        if self._masks is not None:
            bits = torch.arange(8, dtype=torch.uint8, device=logits.device)
            allowed = _to_device_of(logits, self._masks.view(np.uint8))[:, :, None] >> bits & 1
            logits.masked_fill_(allowed.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)
        return samples, logits


class GatherLogprobs:
    def __init__(self, by_sample: dict[int, LogprobsRequest]) -> None:
        self._requests = dict(by_sample)
        self._found: list[Tensor] = []

    def launch(self, all_logits: Tensor, sampled: Tensor, wait: bool = False) -> None:
        if not self._requests:
            return
        asked = np.array([(sample, each.token) for sample, each in self._requests.items()])
        samples, given = _to_device_of(all_logits, asked).unbind(1)
        logprobs = all_logits[samples].float().log_softmax(1)
        own = logprobs.gather(1, torch.where(given < 0, sampled[samples], given)[:, None])
        top = logprobs.topk(max(each.top for each in self._requests.values()))
        self._found = [t.to("cpu", non_blocking=not wait) for t in (own, top.indices, top.values)]

    def read(self) -> dict[int, Logprobs]:
        """Return the logprobs by sample index. The device must have finished what was launched."""
        rows = zip(self._requests.items(), *(part.tolist() for part in self._found), strict=True)
        return {
            sample: (own, tokens[: request.top], values[: request.top])
            for (sample, request), (own,), tokens, values in rows
        }
