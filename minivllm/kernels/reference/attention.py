"""Rope and attention for one sequence, written the obvious way."""

import torch
from torch import Tensor

from minivllm.kernels.interface import Attention


def rotate(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles.chunk(2, dim=-1)
    a, b, rest = heads.tensor_split([cos.shape[-1], angles.shape[-1]], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)


def attend(q: Tensor, k: Tensor, v: Tensor, how: Attention) -> Tensor:
    """Each is [token, head, head_size]. The queries are those of the last tokens."""
    grouped = q.unflatten(1, (k.shape[1], -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, k) * how.scale
    if how.softcap:
        scores = how.softcap * torch.tanh(scores / how.softcap)
    positions = torch.arange(len(k), device=k.device)
    age = positions[len(k) - len(q) :, None] - positions
    hidden = (age < 0) | (age >= (how.window or len(k)))
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
    return torch.einsum("hgqk,khd->qhgd", weights, v).flatten(1)
