"""Rope, the KV cache and attention against the reference backend, over several steps."""

from dataclasses import replace

import pytest
import torch

from minivllm.kernels.cache_spec import AttentionSpec, Rope
from tests.support.cuda import DTYPES, ON_GPU, assert_agrees, random, run_steps

# Each step gives a number of tokens to each of four sequences.
STEPS = [(70, 31, 1, 0), (1, 1, 9, 2), (1, 1, 60, 5), (1, 0, 0, 0), (1, 1, 1, 1)]
FEW_STEPS = [(66, 2), (1, 1), (1, 2), (1, 0)]
if ON_GPU:
    STEPS += [(500, 1, 1, 9)] * 5 + [(1, 1, 1, 1), (1, 0, 0, 0)]
    FEW_STEPS = STEPS

# The interpreter is slow, and float32 checks a shape more closely.
closest_dtypes = pytest.mark.parametrize("dtype", DTYPES if ON_GPU else DTYPES[:1], ids=str)


def attention_spec(dtype, layer, heads, kv_heads, size, turned=0, **more):
    rope = Rope(tuple(random(torch.float32, turned // 2).tolist()), 1) if turned else None
    name = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}[dtype]
    return AttentionSpec(layer, heads, kv_heads, size, size**-0.5, rope=rope, dtype=name, **more)


def input_width(spec):
    return (spec.heads + 2 * spec.kv_heads * (not spec.shared)) * spec.head_size


def assert_layers_agree(
    dtype, specs, steps, deterministic=False, sinks=None, unused=(), error=None
):
    """The layers take their inputs from views of one row."""
    widths = list(map(input_width, specs))

    def compute(backend):
        ops = backend.ops
        vector = None if sinks is None else ops.load_vector(sinks)

        def attend(batch, x):
            views = [ops.columns(x, sum(widths[:i]), width) for i, width in enumerate(widths)]
            pairs = zip(views, specs, strict=True)
            return ops.concat([ops.attention(batch, qkv, spec, vector) for qkv, spec in pairs])

        return run_steps(backend, random(dtype, 97, sum(widths)), attend, steps, [*unused, *specs])

    assert_agrees(compute, dtype, deterministic, error)


SHAPES = [
    (6, 2, 64, 64, 0, 0, False),
    (2, 2, 13, 0, 0, 0, False),
    (20, 1, 80, 32, 0, 2, False),
    (4, 1, 128, 128, 0, 0, False),
    (4, 1, 128, 128, 0, 0, True),
    (2, 1, 256, 256, 5, 0, True),
    (2, 1, 256, 256, 21, 0, False),
]


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [(d, s) for d in DTYPES for s in (SHAPES if ON_GPU or d == torch.float32 else SHAPES[:1])],
    ids=str,
)
def test_rope_cache_and_attention(dtype, shape):
    *sizes, window, softcap, deterministic = shape
    first, second = (
        attention_spec(dtype, layer, *sizes, window=window, softcap=softcap) for layer in range(2)
    )
    assert_layers_agree(dtype, [second], STEPS, deterministic, unused=[first])


@closest_dtypes
def test_cache_groups_of_different_shapes_and_a_layer_that_shares_one(dtype):
    specs = [
        attention_spec(dtype, 0, 3, 1, 16, 16, window=20),
        attention_spec(dtype, 1, 2, 1, 512, 128),
        attention_spec(dtype, 0, 3, 1, 16, 16, window=20, shared=True),
    ]
    assert_layers_agree(dtype, specs, FEW_STEPS)


@closest_dtypes
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_sink_counts_once_however_attention_is_split(dtype, deterministic, monkeypatch):
    monkeypatch.setattr("minivllm.kernels.cuda.tiling.KEYS_PER_QUERY", 1)
    spec = attention_spec(dtype, 0, 4, 2, 16, window=40)
    assert_layers_agree(dtype, [spec], FEW_STEPS, deterministic, torch.tensor([-3.0, 0, 2, 5]))


@closest_dtypes
def test_a_late_chunk_of_a_prompt_is_split_beside_a_decode(dtype, monkeypatch):
    monkeypatch.setattr("minivllm.kernels.cuda.tiling.KEYS_PER_QUERY", 1)
    spec = attention_spec(dtype, 0, 2, 1, 16, 16)
    assert_layers_agree(dtype, [spec], [(70, 66), (1, 70)])


@pytest.mark.parametrize(
    ("dtype", "stored", "error"),
    [(dtype, "int8", 0.025) for dtype in DTYPES] + [(torch.float32, "fp16", 0.002)],
    ids=str,
)
def test_narrower_keys_and_values(dtype, stored, error):
    spec = replace(attention_spec(dtype, 0, 4, 2, 40, 40), dtype=stored)
    assert_layers_agree(dtype, [spec], FEW_STEPS, error=error)
