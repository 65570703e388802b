"""The CPU's ops. They compute nothing: each adds a call to the table that a runner replays."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from minivllm.kernels.cache_spec import AttentionSpec
from minivllm.kernels.cpu.attention.pages import FORMATS
from minivllm.kernels.cpu.attention.products import product_kernel
from minivllm.kernels.cpu.kv_pool import CpuKVPool
from minivllm.kernels.cpu.matmul import fixed_point
from minivllm.kernels.cpu.matmul.packing import pack_matrix, pack_vector
from minivllm.kernels.cpu.quantized.layout import X_WORDS, Layout
from minivllm.kernels.cpu.quantized.linking import look_up_kernel, multiply_kernel
from minivllm.kernels.cpu.quantized.packing import pack_quantized
from minivllm.kernels.cpu.runtime.compile_cache import caching_in
from minivllm.kernels.cpu.runtime.recording import Hidden
from minivllm.kernels.cpu.simd import records
from minivllm.kernels.cpu.simd.memory import Arena
from minivllm.kernels.interface import Activation
from minivllm.kernels.quantized import Quantized
from minivllm.kernels.weight_file import Fields

ACTIVATIONS = {None: records.IDENTITY, "gelu_tanh": records.GELU_TANH, "silu": records.SILU}
NOT_FOR_OP = ("inputs", "outputs", "layout", "order", "gains")  # of a packed weight's fields


class CpuOps:
    """A recorded pass serves every batch, so all that it takes of a `batch` is the KV pool."""

    def __init__(self, arithmetic: str, state_dir: Path) -> None:
        self.mapped_bytes = 0  # of weights that lie in a file
        self._arithmetic = arithmetic
        self._state_dir = state_dir
        self._arena = Arena()

    def arithmetic(self, dtype: torch.dtype) -> str:
        """How weights of this dtype are multiplied."""
        narrow = fixed_point.FASTER and dtype != torch.float32
        return self._arithmetic.replace("auto", "int16" if narrow else "float32")

    def pack_linear(self, weight: Tensor | Quantized, bias: Tensor | None, gated: bool) -> Fields:
        if isinstance(weight, Quantized):
            return pack_quantized(weight, bias, gated)
        return pack_matrix(weight, bias, gated, self.arithmetic(weight.dtype) == "int16")

    def load_linear(self, packed: Fields) -> Fields:
        if not packed["weight"].flags.writeable:
            self.mapped_bytes += packed["weight"].nbytes
        return packed

    def load_norm(self, weight: Tensor, bias: Tensor | None, eps: float, centred: bool) -> Fields:
        scale, shift = (0 if v is None else pack_vector(self._arena, v) for v in (weight, bias))
        return {"weight": scale, "bias": shift, "epsilon": eps, "centred": centred}

    def embed(
        self, batch: CpuKVPool, tokens: Fields, positions: Fields | None = None, scale: float = 1
    ) -> Hidden:
        fields = self._op_fields(tokens, look_up_kernel)
        x = Hidden(tokens["inputs"], calls=[]).record(records.EMBED, **fields, scale=scale)
        if positions:
            fields = self._op_fields(positions, look_up_kernel)
            x.record(records.EMBED, **fields, scale=1, by_position=True, accumulate=True)
        return x

    def norm(self, x: Hidden, weight: Fields, residual: Hidden | None = None) -> Hidden:
        out = residual or x.like(x.width)
        return x.record(records.NORMALIZE, out, accumulate=residual is not None, **weight)

    def qk_norm(self, qkv: Hidden, weight: Fields, spec: AttentionSpec) -> Hidden:
        heads = spec.heads + spec.kv_heads
        return qkv.record(records.NORMALIZE, heads=heads, head_size=spec.head_size, **weight)

    def linear(
        self,
        x: Hidden,
        weight: Fields,
        activation: Activation | None = None,
        residual: Hidden | None = None,
    ) -> Hidden:
        kind, given = weight["format"], x
        if kind == records.INT16:
            x = x.record(records.ROUND, x.like(fixed_point.row_words(x.width)), format=kind)
        elif kind == records.QUANTIZED:
            x = _quantize_rows(x, weight)
        out = residual or x.like(weight["outputs"])
        fused = {"accumulate": residual is not None, "activation": ACTIVATIONS[activation]}
        return x.record(
            records.LINEAR, out, given, **fused, **self._op_fields(weight, multiply_kernel)
        )

    def concat(self, parts: Sequence[Hidden]) -> Hidden:
        out = parts[0].like(sum(part.width for part in parts))
        for index, part in enumerate(parts):
            part.record(records.CONCAT, out, column=sum(each.width for each in parts[:index]))
        return out

    def attention(self, batch: CpuKVPool, qkv: Hidden, spec: AttentionSpec) -> Hidden:
        names = ("heads", "kv_heads", "head_size", "scale", "window", "softcap")
        fields = {name: getattr(spec, name) for name in names}
        fields["kv"] = batch.blocks[0, spec.layer * spec.kv_heads]
        page = batch.layout
        fields |= {"format": FORMATS[page.dtype], "values": page.values, "page_bytes": page.size}
        fields["block_bytes"] = batch.blocks[0].size
        with caching_in(self._state_dir):
            fields["function"] = product_kernel(page, values=False).address
            fields["value_function"] = product_kernel(page, values=True).address
        if (rope := batch.ropes.get(spec.rope)) is not None:
            fields |= {"rope": rope, "rope_size": rope.shape[1]}
        qkv.record(records.STORE_KV, **fields)
        return qkv.record(records.ATTEND, qkv.like(spec.heads * spec.head_size), **fields)

    def select_hidden(self, batch: CpuKVPool, x: Hidden) -> Hidden:
        return x.record(records.GATHER, Hidden(x.width, x.calls, records.SELECTED))

    def select_logit_rows(self, batch: CpuKVPool, selected: Hidden) -> Hidden:
        out = Hidden(selected.width, selected.calls, records.SAMPLES)
        return selected.record(records.GATHER, out)

    def _op_fields(self, weight: Fields, kernel: Callable[[str], Any]) -> Fields:
        fields = {k: v for k, v in weight.items() if k not in NOT_FOR_OP}
        if layout := weight.get("layout"):
            with caching_in(self._state_dir):
                fields["function"] = kernel(layout).address
            fields["block_bytes"] = Layout.parse(layout).block_bytes
        return fields


def _quantize_rows(x: Hidden, weight: Fields) -> Hidden:
    layout = Layout.parse(weight["layout"])
    words = weight["depth"] * (layout.block if layout.fp8 else layout.groups * X_WORDS)
    return x.record(
        records.ROUND,
        x.like(words),
        format=records.QUANTIZED,
        zero=layout.zero,
        runs=0 if layout.fp8 else layout.runs,
        order=weight.get("order", 0),
        scales=weight.get("gains", 0),
    )
