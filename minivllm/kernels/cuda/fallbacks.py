"""Each of `Kernels` in plain torch, by way of the reference ops.

They are the self-check's oracle, and they stand in for a kernel that fails it. They read the host's
batch and wait for the device, so no graph can hold them.
"""

import numpy as np
import torch
from torch import Tensor

from minivllm.kernels.batch import SAMPLE
from minivllm.kernels.cache_spec import AttentionSpec, ConvSpec, EncoderAttentionSpec, RecurrentSpec
from minivllm.kernels.cuda.inputs import PER_SAMPLE, AdaptedRows, CudaBatch, Inputs
from minivllm.kernels.cuda.linear import Linear
from minivllm.kernels.cuda.lora import AdapterTable
from minivllm.kernels.cuda.routing import RowGroups
from minivllm.kernels.cuda.rowwise import Norm
from minivllm.kernels.ops import Activation, ExpertsSpec
from minivllm.kernels.reference import formulas, weights
from minivllm.kernels.reference.backend import sample_token
from minivllm.kernels.reference.ops import ReferenceBatch, ReferenceOps


def embed(
    inputs: Inputs,
    by_token: Linear,
    by_position: Linear | None,
    by_type: Linear | None,
    scale: float,
    dtype: torch.dtype,
) -> Tensor:
    tokens, positions, *_ = inputs.indices()
    x = scale * _plain(by_token).floats(tokens)
    types = inputs.parts["token_types"][: inputs.rows].long()
    for table, ids in ((by_position, positions), (by_type, types)):
        if table:
            x += _plain(table).floats(ids)
    return x.to(dtype)


def normalize(x: Tensor, norm: Norm, out: Tensor, size: int, accumulate: bool = False) -> Tensor:
    width = len(norm[0])
    y = weights.Norm(*norm).apply(x[:, :width].float(), size)
    out[:, :width] = y + out[:, :width] if accumulate else y
    return out


def multiply(
    x: Tensor, linear: Linear, groups: RowGroups, residual: Tensor | None, *_: object
) -> Tensor:
    plain = _plain(linear, groups.experts)
    out = x.new_zeros(groups.pairs, len(linear.weight) // groups.experts)
    for expert, pairs in groups.by_expert(x.device):
        out[pairs] = plain.product(x[pairs // (groups.pairs // len(x))].float(), expert).to(x.dtype)
    return out if residual is None else residual.add_(out[:, : linear.outputs])


def add_adapters(y: Tensor, x: Tensor, table: AdapterTable, adapted: AdaptedRows) -> Tensor:
    for slot, first, count in adapted.tiles[: 3 * int(adapted.tile_count[0])].view(-1, 3).tolist():
        if updates := table.updates.get(slot):
            rows = adapted.rows[first : first + count].long()
            parts = [x[rows].float() @ down.float().T @ up.float().T for down, up in updates]
            y[rows] += torch.cat(parts, dim=1).to(y.dtype)
    return y


def activate(
    x: Tensor,
    activation: Activation | None,
    values: Tensor | None = None,
    residual: Tensor | None = None,
    factor: float = 1,
) -> Tensor:
    y = formulas.activate(x.float(), activation, None if values is None else values.float())
    return _plus(y * factor, residual, x.dtype)


def soft_cap(x: Tensor, cap: float) -> Tensor:
    return x.copy_(cap * torch.tanh(x.float() / cap))


def route(logits: Tensor, spec: ExpertsSpec, scales: Tensor | None) -> tuple[RowGroups, Tensor]:
    chosen, shares = formulas.route(logits.float(), spec, scales)
    ours = chosen.flatten() == torch.arange(spec.count, device=chosen.device)[:, None]
    members = (~ours).int().argsort(dim=1, stable=True)[:, : len(logits)].int().contiguous()
    return RowGroups(len(logits), spec.count, spec.top_k, ours.sum(1).int(), members), shares


def weighted_sum(outputs: Tensor, shares: Tensor, residual: Tensor | None) -> Tensor:
    y = torch.einsum("rkc,rk->rc", outputs.unflatten(0, shares.shape).float(), shares)
    return _plus(y, residual, outputs.dtype)


def attention(batch: CudaBatch, qkv: Tensor, spec: AttentionSpec, sinks: Tensor | None) -> Tensor:
    ops = ReferenceOps(qkv.device)
    return ops.attention(_on_host(batch), qkv.float(), spec, sinks).to(qkv.dtype)


def encoder_attention(
    batch: CudaBatch,
    qkv: Tensor,
    spec: EncoderAttentionSpec,
    rope: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    ops = ReferenceOps(qkv.device)
    return ops.encoder_attention(_on_host(batch), qkv.float(), spec, rope, bias).to(qkv.dtype)


def causal_conv(
    batch: CudaBatch, x: Tensor, weight: Tensor, spec: ConvSpec, activation: Activation | None
) -> Tensor:
    ops = ReferenceOps(x.device)
    return ops.causal_conv(_on_host(batch), x.float(), weight, spec, activation).to(x.dtype)


def linear_attention(
    batch: CudaBatch, qkv: Tensor, gates: Tensor, weight: Tensor, spec: RecurrentSpec
) -> Tensor:
    """It fills a block in another order than the kernel does, so the two cannot share a pool."""
    ops = ReferenceOps(qkv.device)
    y = ops.linear_attention(_on_host(batch), qkv.float(), gates.float(), weight, spec)
    return y.to(qkv.dtype)


def sample(inputs: Inputs, logits: Tensor, allowed: Tensor) -> Tensor:
    count = min(inputs.samples, int(inputs.parts["count_samples"][0]))
    masked = logits[:count].masked_fill(allowed[: logits.shape[1]] == 0, -torch.inf)
    if inputs.not_finite is not None:
        inputs.not_finite[:count] = ~masked.amax(1).isfinite()
    fields = zip(*(inputs.parts[name][:count].tolist() for name in PER_SAMPLE), strict=True)
    samples = [(0, i and 1 / i, k, p, np.exp(low), key % 2**64) for i, k, p, low, key in fields]
    tokens = list(map(sample_token, masked, np.array(samples, SAMPLE)))
    inputs.sampled[:count] = inputs.sampled.new_tensor(tokens)
    return inputs.sampled


def _plain(linear: Linear, experts: int = 1) -> weights.Linear:
    return weights.Linear(linear.weight, linear.bias, False, experts, {})


def _plus(y: Tensor, residual: Tensor | None, dtype: torch.dtype) -> Tensor:
    return y.to(dtype).contiguous() if residual is None else residual.copy_(residual + y)


def _on_host(batch: CudaBatch) -> ReferenceBatch:
    return ReferenceBatch(batch.inputs.batch, batch.pools)
