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


class AdjustLogits:
    def __init__(self, by_sample: dict[int, LogitsAdjustment], vocabulary: int) -> None:
        each = list(by_sample.values())
        self._samples = np.array(list(by_sample))
        offsets = [row * vocabulary + one.tokens.astype(np.int64) for row, one in enumerate(each)]
        self._offsets = np.concatenate(offsets)
        self._penalties = np.concatenate([one.penalties for one in each])
        self._shifts = np.concatenate([one.shifts for one in each])
        self._masks = None
        if any(one.mask is not None for one in each):
            anything = np.full(-(-vocabulary // 32), -1, np.int32)
            self._masks = np.stack([anything if one.mask is None else one.mask for one in each])

    def apply(self, all_logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the adjusted samples' indices, and an adjusted float32 copy of their logits."""
        samples, offsets, penalties, shifts = (
            _to_device_of(all_logits, array)
            for array in (self._samples, self._offsets, self._penalties, self._shifts)
        )
        logits = all_logits[samples].float()
        old = logits.view(-1)[offsets]
        logits.view(-1)[offsets] = torch.where(old > 0, old / penalties, old * penalties) + shifts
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
