"""Activations, routing, RoPE and attention, as functions of plain tensors."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from minivllm.kernels.cache_spec import (
    MAX_DISTANCE,
    AttentionSpec,
    EncoderAttentionSpec,
)
from minivllm.kernels.ops import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation, ExpertsSpec

PIECE = 1 << 24  # float32 weights, or attention's scores, that are held at once
ACTIVATIONS: dict[Activation | None, Any] = {
    None: lambda x: x,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}


def plus(y: Tensor, residual: Tensor | None) -> Tensor:
    return y if residual is None else residual + y


def pieces(start: int, stop: int, width: int) -> Iterator[slice]:
    """Cut rows of this width so that a piece is small, whatever the model and the context."""
    step = max(1, PIECE // width)
    return (slice(at, min(stop, at + step)) for at in range(start, stop, step))


def activate(x: Tensor, activation: Activation | None, values: Tensor | None = None) -> Tensor:
    if activation == "swiglu_oai" and values is not None:
        gate = x.clamp(max=SWIGLU_LIMIT)
        up = values.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1
        return gate * torch.sigmoid(SWIGLU_ALPHA * gate) * up
    result: Tensor = ACTIVATIONS[activation](x)
    return result if values is None else result * values


def route(logits: Tensor, spec: ExpertsSpec, scales: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return each row's experts, and their shares of it."""
    chosen = logits.argsort(dim=1, descending=True, stable=True)[:, : spec.top_k]
    shares = logits.softmax(1).gather(1, chosen)
    shares = shares / shares.sum(1, keepdim=True) if spec.normalize else shares
    return chosen, shares if scales is None else shares * scales[chosen]


def rotate(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles.chunk(2, dim=-1)
    a, b, rest = heads.tensor_split([cos.shape[-1], angles.shape[-1]], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)


def attend(
    q: Tensor, k: Tensor, v: Tensor, lookahead: Tensor, spec: AttentionSpec, sinks: Tensor | None
) -> Tensor:
    """Attend over one sequence. q, k and v are [token, head, head_size]; q has the last tokens."""
    grouped = q.unflatten(1, (k.shape[1], -1))
    positions = torch.arange(len(k), device=k.device)
    mixed = []
    for rows in pieces(0, len(q), spec.heads * len(k)):
        scores = torch.einsum("qhgd,khd->hgqk", grouped[rows], k) * spec.scale
        if spec.softcap:
            scores = spec.softcap * torch.tanh(scores / spec.softcap)
        age = positions[len(k) - len(q) :][rows, None] - positions
        masked = (age < -lookahead[rows, None]) | (age >= (spec.window or len(k)))
        scores = scores.masked_fill(masked, -torch.inf)
        if sinks is not None:
            column = sinks.view(k.shape[1], -1, 1, 1).expand(-1, -1, len(age), 1)
            scores = torch.cat([scores, column], 3)
        mixed.append(torch.einsum("hgqk,khd->qhgd", scores.softmax(-1)[..., : len(k)], v))
    return torch.cat(mixed).flatten(1)


def attend_both_ways(
    q: Tensor, k: Tensor, v: Tensor, spec: EncoderAttentionSpec, distance_bias: Tensor | None
) -> Tensor:
    positions = torch.arange(len(k), device=k.device)
    mixed = []
    for rows in pieces(0, len(q), spec.heads * len(k)):
        scores = torch.einsum("qhd,khd->hqk", q[rows], k) * spec.scale
        distance = positions - positions[rows, None]
        if distance_bias is not None:
            columns = distance.clamp(-MAX_DISTANCE, MAX_DISTANCE) + MAX_DISTANCE
            scores = scores + distance_bias.view(spec.heads, -1)[:, columns]
        scores = scores.masked_fill(distance.abs() > (spec.reach or len(k)), -torch.inf)
        mixed.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v))
    return torch.cat(mixed).flatten(1)
