"""Launch every kernel at the shapes of real models, for a compiler. No value is computed."""

import itertools
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from minivllm.kernels.batch import Batch
from minivllm.kernels.cache_spec import (
    AttentionSpec,
    ConvSpec,
    EncoderAttentionSpec,
    RecurrentSpec,
    Rope,
    cache_groups,
)
from minivllm.kernels.cuda.backend import CudaBackend
from minivllm.kernels.cuda.gpu import Interpreter, Work
from minivllm.kernels.cuda.inputs import AdaptedRows, CudaBatch
from minivllm.kernels.cuda.ops import CudaOps, Linear
from minivllm.kernels.cuda.runner import OUTPUT_ALIGNMENT
from minivllm.kernels.interface import FLOATS
from minivllm.kernels.ops import ExpertsSpec, LowRank
from minivllm.kernels.rounding import quantize
from minivllm.worker.loading import warm_up
from tests.support.codes import KINDS, random_codes

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
ROWS = 80  # enough for prefill tiles


class Compiler(Interpreter):
    sm_count = 132
    has_bf16 = True

    def capture(self, works: list[Work]) -> list[Work]:
        works[0]()
        works[-1]()
        return works


@dataclass(frozen=True)
class Mixture:
    hidden: int
    inner: int
    spec: ExpertsSpec
    kind: str | None  # of codes
    bias: bool = False


def _attention(heads: int, kv_heads: int, size: int, turned: int, **more: Any) -> AttentionSpec:
    rope = Rope((1.0,) * (turned // 2), 1) if turned else None
    return AttentionSpec(0, heads, kv_heads, size, 0.1, rope=rope, **more)


ATTENTION = {
    "gpt2": _attention(12, 12, 64, 0),
    "llama-3-8b": _attention(32, 8, 128, 128),
    "qwen3-30b-a3b": _attention(32, 4, 128, 128),
    "gpt-oss-20b": _attention(64, 8, 64, 64, window=128),
    "qwen3.5-35b-a3b": _attention(16, 2, 256, 64, rope_axes=(0, 1, 2, 0) * 8),
    "gemma-2-9b": _attention(16, 8, 256, 256, window=4096, softcap=50.0),
    "gemma-4-26b-a4b": _attention(16, 2, 512, 128),
}
ENCODERS = {
    "all-mpnet-base-v2": EncoderAttentionSpec(12, 64, 0.1),
    "modernbert-base": EncoderAttentionSpec(12, 64, 0.1, reach=64),
    "all-minilm-l6-v2": EncoderAttentionSpec(12, 32, 0.1),
}
MIXTURES = {
    "qwen3-30b-a3b": Mixture(2048, 768, ExpertsSpec(128, 8, "silu"), "Q4_K"),
    "qwen3-30b-a3b at 16 bits": Mixture(2048, 768, ExpertsSpec(128, 8, "silu"), None),
    "gpt-oss-20b": Mixture(2880, 2880, ExpertsSpec(32, 4, "swiglu_oai"), "MXFP4", bias=True),
    "qwen3.5-35b-a3b": Mixture(2048, 512, ExpertsSpec(256, 8, "silu"), None),
    "granite-4.0-h-tiny": Mixture(1536, 512, ExpertsSpec(64, 6, "silu"), None),
}
# Llama-3-8B's matrices, as outputs and inputs, each with a kind of codes that files give it.
LLAMA_3_8B = [
    (6144, 4096, "GPTQ"),
    (4096, 4096, "FP8"),
    (28_672, 4096, "Q4_K"),
    (4096, 14_336, "Q6_K"),
]
RECURRENT = {
    "qwen3.5-35b-a3b": RecurrentSpec(0, "delta", 32, 16, 128, 128),
    "granite-4.0-h-tiny": RecurrentSpec(0, "ssm", 48, 1, 128, 64),
}


def load(ops: CudaOps, weight: Any, bias: Tensor | None = None, gated: bool = False) -> Linear:
    return ops.load_linear(ops.pack_linear(weight, bias, gated))


def _repeated(linear: Linear, outputs: int, experts: int = 1) -> Linear:
    """One row stands for all of them."""
    held: Any = linear.weight
    if isinstance(held, Tensor):
        held = held[:1].expand(experts * outputs, -1)
    else:
        codes = held.planes.codes[:1].expand(experts * outputs, -1)
        held = replace(held, planes=held.planes._replace(codes=codes))
    return replace(linear, weight=held, outputs=outputs)


def _step(dtype: torch.dtype, spec: Any, layer: Any, vocabulary: int = 128_256) -> None:
    """Run `layer(ops, batch)` as a step of one row, and as one of many."""
    backend = CudaBackend(Compiler(), deterministic=False)
    backend.ops.adopt(dtype)

    def forward(batch: CudaBatch) -> tuple[Tensor, Tensor]:
        layer(backend.ops, batch)
        padded = vocabulary + -vocabulary % OUTPUT_ALIGNMENT
        logits = torch.empty(batch.inputs.samples, padded, dtype=dtype)[:, :vocabulary]
        return logits, logits

    pools = [backend.kv_pool(group, 1, 1) for group in cache_groups(spec)]
    batch = Batch(ROWS, ROWS, 1)
    warm_up(batch, backend.bind(forward, batch, pools, torch.ones(vocabulary, dtype=torch.bool)))


def launch_attention(dtype: torch.dtype, model: str, kv_dtype: str | None = None) -> None:
    own = next(name for name, each in FLOATS.items() if each == dtype)
    spec = replace(ATTENTION[model], dtype=kv_dtype or own)
    sinks = torch.ones(spec.heads) if model == "gpt-oss-20b" else None

    def layer(ops: CudaOps, batch: CudaBatch) -> None:
        width = (spec.heads + 2 * spec.kv_heads) * spec.head_size
        ops.attention(batch, torch.empty(batch.inputs.rows, width, dtype=dtype), spec, sinks)

    _step(dtype, [spec], layer, {"gpt2": 50_257, "qwen3-30b-a3b": 151_936}.get(model, 128_256))


def launch_encoder(dtype: torch.dtype, model: str) -> None:
    ops, spec, batch = CudaOps(Compiler(), deterministic=False), ENCODERS[model], _one_token()
    rope = torch.ones(spec.head_size) if model == "modernbert-base" else None
    bias = torch.ones(1) if model == "all-mpnet-base-v2" else None
    qkv = torch.empty(1, 3 * spec.heads * spec.head_size, dtype=dtype)
    mixed = ops.encoder_attention(batch, qkv, spec, rope, bias)
    ops.gate(mixed, mixed, "gelu")


def launch_lora(dtype: torch.dtype) -> None:
    """Llama-3-8B's queries, keys and values."""
    ops, ids = CudaOps(Compiler(), deterministic=True), torch.zeros(1, dtype=torch.int32)
    qkv = load(ops, torch.empty(6144, 4096, dtype=dtype))
    updates = [LowRank(torch.empty(16, 4096), torch.empty(n, 16)) for n in (4096, 1024, 1024)]
    ops.set_adapter(qkv, 1, updates)
    ops.adapted = AdaptedRows(ids, ids, ids)
    ops.linear(torch.empty(1, 4096, dtype=dtype), qkv)


def launch_recurrent(dtype: torch.dtype, model: str) -> None:
    spec = RECURRENT[model]
    conv = ConvSpec(0, 2 * spec.key_heads * spec.key_size + spec.heads * spec.value_size, 4)

    def layer(ops: CudaOps, batch: CudaBatch) -> None:
        x = torch.empty(batch.inputs.rows, conv.channels + 2 * spec.heads, dtype=dtype)
        qkv = ops.causal_conv(batch, x[:, : conv.channels], torch.ones(1), conv, "silu")
        y = ops.linear_attention(batch, qkv, x[:, conv.channels :], torch.ones(1), spec)
        ops.gate(y, x[:, : y.shape[1]], "silu")

    _step(dtype, [conv, spec], layer)


def launch_mixture(dtype: torch.dtype, model: str, shares: tuple[int, ...] = (64,)) -> None:
    """A decode, and steps that give each expert as many rows as `shares` says."""
    ops, mixture = CudaOps(Compiler(), deterministic=False), MIXTURES[model]
    spec = mixture.spec

    def weight(outputs: int, inputs: int, gated: bool) -> Linear:
        row = random_codes(mixture.kind, 1, inputs, dtype) if mixture.kind else None
        bias = torch.ones(1) if mixture.bias else None
        one = load(ops, torch.empty(1, inputs, dtype=dtype) if row is None else row, bias, gated)
        return _repeated(one, outputs, spec.count)

    up = weight(2 * mixture.inner, mixture.hidden, True)
    down = weight(mixture.hidden, mixture.inner, False)
    for rows in (1, *(share * spec.count // spec.top_k for share in shares)):
        x, logits = (torch.empty(rows, n, dtype=dtype) for n in (mixture.hidden, spec.count))
        ops.experts(x, logits, (up, down), spec, residual=x)


def _one_token() -> Any:
    ids = torch.zeros(1, dtype=torch.int32)
    names = ("count_rows", "count_spans", "spans", "tokens", "positions", "owners", "rope_shifts")
    parts = dict.fromkeys(names, ids)
    return mock.Mock(inputs=mock.Mock(rows=1, sequences=1, sampled=ids, parts=parts))


def launch_dense(dtype: torch.dtype, like_gpt2: bool) -> None:
    ops = CudaOps(Compiler(), deterministic=True)
    hidden = 768 if like_gpt2 else 4096
    bias = torch.ones(hidden) if like_gpt2 else None
    square = torch.empty(hidden, hidden, dtype=dtype)
    up, down = load(ops, square, bias, gated=not like_gpt2), load(ops, square, bias)
    x = ops.embed(_one_token(), down, down if like_gpt2 else None)
    norm = ops.load_norm(torch.ones(hidden), bias, 1e-5, centred=like_gpt2)
    ops.norm(x, norm, residual=None if like_gpt2 else x)
    ops.linear(x, up, "gelu_tanh" if like_gpt2 else "silu")
    ops.linear(x, down, residual=x)
    if not like_gpt2:
        ops.norm_heads(x, norm, 256)
        ops.gate(ops.soft_cap(x, 30), x[:, :1], "sigmoid", residual=x)


def launch_quantized(dtype: torch.dtype) -> None:
    """Every tile at 4 bits, and at 8 the one that needs the most shared memory.

    The kinds that checkpoints have are shared out among the dtypes and the tiles, to save time.
    """
    ops = CudaOps(Compiler(), deterministic=False)
    weight = torch.ones(128, 4096, dtype=dtype)
    int8, int4 = (load(ops, quantize(weight, bits), weight[:, 0]) for bits in (8, 4))
    kinds = list(KINDS)[DTYPES.index(dtype) :: len(DTYPES)]
    others = [load(ops, random_codes(kind, *weight.shape, dtype)) for kind in kinds]
    launches = [(1, int4), (64, int4), (256, int4), (256, int8)]
    for rows, matrix in (*launches, *zip(itertools.cycle([64, 256, 1]), others)):
        ops.linear(weight.new_empty(rows, 4096), matrix, residual=weight.new_empty(rows, 128))
    for table in others:
        ops.embed(_one_token(), table, int8)


def launch_hot_path(dtype: torch.dtype) -> None:
    """What the steps of Llama-3-8B and Qwen3-30B-A3B launch, at 16 bits and quantized."""
    launch_dense(dtype, like_gpt2=False)
    launch_lora(dtype)
    for model, kv_dtype in (("llama-3-8b", None), ("llama-3-8b", "int8"), ("qwen3-30b-a3b", None)):
        launch_attention(dtype, model, kv_dtype)
    for model in ("qwen3-30b-a3b", "qwen3-30b-a3b at 16 bits"):
        launch_mixture(dtype, model, shares=(64, 256))
    ops = CudaOps(Compiler(), deterministic=False)
    matrices = [(n, random_codes(kind, 1, inputs, dtype)) for n, inputs, kind in LLAMA_3_8B]
    matrices.append((28_672, quantize(torch.ones(1, 4096, dtype=dtype), 4)))
    for (outputs, row), rows in itertools.product(matrices, (1, 64, 256)):
        x = torch.empty(rows, row.inputs, dtype=dtype)
        residual = x.new_empty(rows, outputs) if outputs == 4096 else None
        ops.linear(x, _repeated(load(ops, row), outputs), residual=residual)
