"""Steering and scoring in torch, for the backends whose logits are tensors.

Each class copies what it needs from the batch when it is made, and then never waits for the device.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from minivllm.kernels.batch import LogitsAdjustment, LogprobsRequest
from minivllm.wire.messages import Logprobs


def _beside(tensor: Tensor, array: NDArray[Any]) -> Tensor:
    host = torch.from_numpy(array)
    return host.pin_memory().to(tensor.device, non_blocking=True) if tensor.is_cuda else host


class AdjustLogits:
    def __init__(self, by_sample: dict[int, LogitsAdjustment], vocabulary: int) -> None:
        each = list(by_sample.values())
        self._samples = np.array(list(by_sample))
        places = [row * vocabulary + one.tokens.astype(np.int64) for row, one in enumerate(each)]
        self._places = np.concatenate(places)
        self._penalties = np.concatenate([one.penalties for one in each])
        self._shifts = np.concatenate([one.shifts for one in each])
        self._masks = None
        if any(one.mask is not None for one in each):
            anything = np.full(-(-vocabulary // 32), -1, np.int32)
            self._masks = np.stack([anything if one.mask is None else one.mask for one in each])

    def apply(self, all_logits: Tensor) -> tuple[Tensor, Tensor]:
        """The steered draws, and a changed float32 copy of their logits."""
        samples, places, penalties, shifts = (
            _beside(all_logits, array)
            for array in (self._samples, self._places, self._penalties, self._shifts)
        )
        logits = all_logits[samples].float()
        old = logits.view(-1)[places]
        logits.view(-1)[places] = torch.where(old > 0, old / penalties, old * penalties) + shifts
        if self._masks is not None:
            bits = torch.arange(8, dtype=torch.uint8, device=logits.device)
            allowed = _beside(logits, self._masks.view(np.uint8))[:, :, None] >> bits & 1
            logits.masked_fill_(allowed.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)
        return samples, logits


class GatherLogprobs:
    def __init__(self, by_sample: dict[int, LogprobsRequest]) -> None:
        self._asked = dict(by_sample)
        self._found: list[Tensor] = []

    def launch(self, all_logits: Tensor, sampled: Tensor, wait: bool = False) -> None:
        if not self._asked:
            return
        asked = np.array([(sample, each.token) for sample, each in self._asked.items()])
        samples, given = _beside(all_logits, asked).unbind(1)
        logprobs = all_logits[samples].float().log_softmax(1)
        own = logprobs.gather(1, torch.where(given < 0, sampled[samples], given)[:, None])
        top = logprobs.topk(max(each.top for each in self._asked.values()))
        self._found = [t.to("cpu", non_blocking=not wait) for t in (own, top.indices, top.values)]

    def read(self) -> dict[int, Logprobs]:
        """Once the device has done what was launched."""
        rows = zip(self._asked.items(), *(part.tolist() for part in self._found), strict=True)
        return {
            sample: (own, tokens[: asked.top], values[: asked.top])
            for (sample, asked), (own,), tokens, values in rows
        }
