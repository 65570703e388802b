"""The recurrent ops in plain torch, a token at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from minivllm.kernels.batch import BLOCK_SIZE, NO_BLOCK
from minivllm.kernels.cache_spec import ConvSpec, RecurrentSpec

LENGTH_EPSILON = 1e-6


def convolve(
    x: Tensor, start: int, table: list[int], blocks: Tensor, weight: Tensor, spec: ConvSpec
) -> Tensor:
    """Convolve one sequence's rows, the first of which has the position `start`."""
    kept = blocks.unflatten(1, (BLOCK_SIZE, -1))
    earlier = [
        kept[table[at // BLOCK_SIZE], at % BLOCK_SIZE] if at >= 0 else torch.zeros_like(x[0])
        for at in range(start - spec.taps + 1, start)
    ]
    inputs = torch.stack([*earlier, *x])
    for row, block, slot in _kept_rows(len(x), start, table):
        kept[block, slot] = x[row]
    *taps, bias = weight.view(-1, spec.channels)
    result: Tensor = sum((tap * inputs[at : at + len(x)] for at, tap in enumerate(taps)), bias)
    return result


def recur(
    qkv: Tensor,
    gates: Tensor,
    start: int,
    table: list[int],
    blocks: Tensor,
    weight: Tensor,
    spec: RecurrentSpec,
) -> Tensor:
    """Run one sequence's rows, after replaying those of its block that came before them."""
    shape = (spec.heads, spec.key_size, spec.value_size)
    states, kept = blocks.tensor_split([shape[0] * shape[1] * shape[2]], dim=1)
    states, kept = states.unflatten(1, shape), kept.unflatten(1, (BLOCK_SIZE, -1))
    index, done = divmod(start, BLOCK_SIZE)
    state = states[table[index - 1]] if index else torch.zeros_like(states[0])
    for token in kept[table[index], :done]:
        state = _advance(state, token, spec)
    queries, values, tokens = _prepare(qkv, gates, weight.view(3, -1), spec)
    places = {row: place for row, *place in _kept_rows(len(qkv), start, table)}
    results = []
    for row, token in enumerate(tokens):
        state = _advance(state, token, spec)
        results.append(torch.einsum("hk,hkv->hv", _for_each_head(queries[row], spec), state))
        if row in places:
            block, slot = places[row]
            kept[block, slot] = token
            if slot == BLOCK_SIZE - 1:
                states[block] = state
    skip = weight.view(3, -1, 1)[2] if spec.rule == "ssm" else 0
    return (torch.stack(results) + skip * values).flatten(1)


def _kept_rows(count: int, start: int, table: list[int]) -> Iterator[tuple[int, int, int]]:
    for row in range(count):
        index, slot = divmod(start + row, BLOCK_SIZE)
        if table[index] != NO_BLOCK:
            yield row, table[index], slot


def _prepare(
    qkv: Tensor, gates: Tensor, weight: Tensor, spec: RecurrentSpec
) -> tuple[Tensor, Tensor, Tensor]:
    """Return queries, values, and all that each token does to the state, as a block keeps it."""
    keys = (spec.key_heads, spec.key_size)
    shapes = zip(spec.columns, (keys, keys, (spec.heads, spec.value_size)), strict=True)
    q, k, v = (qkv[:, at : at + n * size].unflatten(1, (n, size)) for at, (n, size) in shapes)
    rate = step = functional.softplus(gates[:, -spec.heads :] + weight[1])
    if spec.rule == "delta":
        q, k = (x * (x.square().sum(2, keepdim=True) + LENGTH_EPSILON).rsqrt() for x in (q, k))
        q, rate = q * spec.key_size**-0.5, gates[:, : spec.heads].sigmoid()
    return q, v, torch.cat([k.flatten(1), v.flatten(1), (weight[0] * step).exp(), rate], dim=1)


def _advance(state: Tensor, token: Tensor, spec: RecurrentSpec) -> Tensor:
    sizes = [spec.key_heads * spec.key_size, spec.heads * spec.value_size, spec.heads, spec.heads]
    key, value, decay, rate = token.split(sizes)
    key, value = _for_each_head(key.view(spec.key_heads, -1), spec), value.view(spec.heads, -1)
    state = state * decay[:, None, None]
    if spec.rule == "delta":
        value = value - torch.einsum("hk,hkv->hv", key, state)
    return state + torch.einsum("hk,hv->hkv", key, rate[:, None] * value)


def _for_each_head(keys: Tensor, spec: RecurrentSpec) -> Tensor:
    share = spec.heads // spec.key_heads
    return keys.repeat(share, 1) if spec.tiled else keys.repeat_interleave(share, dim=0)
