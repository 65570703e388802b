"""The sampling rule, written the obvious way."""

import numpy as np
import torch
from torch import Tensor

from minivllm.kernels.noise import uniforms


def sample(logits: Tensor, draw: np.void) -> int:
    if draw["temperature"] == 0:
        return int(logits.argmax())
    logits = logits.cpu().double()
    weights = ((logits - logits.max()) / float(draw["temperature"])).exp()
    if 0 < draw["top_k"] < len(weights):
        weights[weights < weights.topk(int(draw["top_k"])).values[-1]] = 0
    if draw["top_p"] < 1:
        ranked = weights.sort(descending=True).values
        mass = ranked.cumsum(0)
        weights[weights < ranked[torch.searchsorted(mass, float(draw["top_p"]) * mass[-1])]] = 0
    weights[weights < draw["min_p"]] = 0
    waits = -torch.log1p(-torch.from_numpy(uniforms(int(draw["key"]), len(weights))))
    return int((waits / weights).argmin())
