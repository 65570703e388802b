"""The sampler that the others are tested against: `kernels.noise`'s rule, the obvious way."""

import numpy as np
import torch
from torch import Tensor

from minivllm.kernels.noise import uniforms


def sample_token(logits: Tensor, sample: np.void) -> int:
    if sample["temperature"] == 0:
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
