"""RoPE and causal attention for one sequence, written the obvious way."""

import torch
from torch import Tensor

from minivllm.kernels.cache_spec import AttentionSpec


def rotate(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles.chunk(2, dim=-1)
    a, b, rest = heads.tensor_split([cos.shape[-1], angles.shape[-1]], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)


def attend(q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec) -> Tensor:
    """q, k and v are [token, head, head_size]. The queries are those of the last tokens."""
    grouped = q.unflatten(1, (k.shape[1], -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, k) * spec.scale
    if spec.softcap:
        scores = spec.softcap * torch.tanh(scores / spec.softcap)
    positions = torch.arange(len(k), device=k.device)
    age = positions[len(k) - len(q) :, None] - positions
    masked = (age < 0) | (age >= (spec.window or len(k)))
    weights = scores.masked_fill(masked, -torch.inf).softmax(-1)
    return torch.einsum("hgqk,khd->qhgd", weights, v).flatten(1)
