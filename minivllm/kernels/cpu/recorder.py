"""The CPU's ops. They compute nothing: each adds a call to the table that a runner replays."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from minivllm.kernels.cache_spec import (
    AttentionSpec,
    CacheSpec,
    ConvSpec,
    EncoderAttentionSpec,
    RecurrentSpec,
    locate,
)
from minivllm.kernels.cpu.adapters import AdapterTable
from minivllm.kernels.cpu.attention.encoder import attend_both_ways
from minivllm.kernels.cpu.attention.pages import FORMATS, PageLayout
from minivllm.kernels.cpu.attention.products import product_kernel
from minivllm.kernels.cpu.kv_pool import CpuKVPool, layer_bytes, page_layout
from minivllm.kernels.cpu.matmul import fixed_point, lora
from minivllm.kernels.cpu.matmul.linear import band_rows
from minivllm.kernels.cpu.matmul.packing import pack_matrix, pack_vector
from minivllm.kernels.cpu.ops import experts, pointwise, recurrent
from minivllm.kernels.cpu.quantized.layout import X_WORDS, Layout
from minivllm.kernels.cpu.quantized.linking import look_up_kernel, multiply_kernel
from minivllm.kernels.cpu.quantized.packing import pack_quantized
from minivllm.kernels.cpu.runtime.compile_cache import caching_in
from minivllm.kernels.cpu.runtime.recording import Buffer, Call, Hidden
from minivllm.kernels.cpu.simd import records
from minivllm.kernels.cpu.simd.memory import Arena
from minivllm.kernels.cpu.simd.specialize import compile_variant
from minivllm.kernels.ops import Activation, ExpertsSpec, LowRank
from minivllm.kernels.quantized import Quantized
from minivllm.kernels.weight_file import Fields

ACTIVATIONS = {
    None: records.IDENTITY,
    "gelu": records.GELU,
    "gelu_tanh": records.GELU_TANH,
    "silu": records.SILU,
    "sigmoid": records.SIGMOID,
    "swiglu_oai": records.SWIGLU_OAI,
}
NOT_FOR_OP = ("inputs", "outputs", "layout", "order", "gains", "lora")  # of a weight's fields
CONV_CHANNELS = 1024  # in a work item


class RecordedBatch(NamedTuple):
    """A recorded pass serves every batch, so it takes nothing of one but the KV pools."""

    pools: Sequence[CpuKVPool]
    calls: list[Call]


class CpuOps:
    def __init__(self, arithmetic: str, state_dir: Path) -> None:
        self.mapped_bytes = 0  # of weights that lie in a file
        self._arithmetic = arithmetic
        self._state_dir = state_dir
        self._arena = Arena()

    def arithmetic(self, dtype: torch.dtype) -> str:
        """How weights of this dtype are multiplied."""
        narrow = fixed_point.FASTER and dtype != torch.float32
        return self._arithmetic.replace("auto", "int16" if narrow else "float32")

    def pack_linear(
        self, weight: Tensor | Quantized, bias: Tensor | None, gated: bool, experts: int = 1
    ) -> Fields:
        if isinstance(weight, Quantized):
            return pack_quantized(weight, bias, gated, experts)
        return pack_matrix(weight, bias, gated, self.arithmetic(weight.dtype) == "int16", experts)

    def load_linear(self, packed: Fields) -> Fields:
        if not packed["weight"].flags.writeable:
            self.mapped_bytes += packed["weight"].nbytes
        return packed

    def count_outputs(self, weight: Fields) -> int:
        return int(weight["outputs"] * (1 + weight["gated"]))

    def set_adapter(self, weight: Fields, slot: int, updates: Sequence[LowRank]) -> None:
        if "lora" not in weight:
            weight["lora"] = AdapterTable(updates)
        weight["lora"].set(slot, updates)

    def load_norm(self, weight: Tensor, bias: Tensor | None, eps: float, centred: bool) -> Fields:
        scale, shift = (0 if v is None else pack_vector(self._arena, v) for v in (weight, bias))
        fields = {"weight": scale, "bias": shift, "depth": len(weight)}
        return fields | {"epsilon": eps, "centred": centred}

    def load_vector(self, values: Tensor) -> Buffer:
        return pack_vector(self._arena, values.flatten())

    def embed(
        self,
        batch: RecordedBatch,
        tokens: Fields,
        positions: Fields | None = None,
        scale: float = 1,
        types: Fields | None = None,
    ) -> Hidden:
        fields = self._op_fields(tokens, look_up_kernel)
        x = Hidden(tokens["inputs"], batch.calls).record(records.EMBED, **fields, scale=scale)
        for index, table in ((records.BY_POSITION, positions), (records.BY_TYPE, types)):
            if table:
                fields = self._op_fields(table, look_up_kernel)
                x.record(records.EMBED, **fields, scale=1, index=index, accumulate=True)
        return x

    def merge_embeddings(self, batch: RecordedBatch, x: Hidden) -> Hidden:
        return x.record(records.MERGE)

    def norm(self, x: Hidden, weight: Fields, residual: Hidden | None = None) -> Hidden:
        out = residual or x.like(x.width)
        return x.record(records.NORMALIZE, out, accumulate=residual is not None, **weight)

    def norm_heads(self, x: Hidden, weight: Fields, head_size: int) -> Hidden:
        heads = weight["depth"] // head_size
        return x.record(records.NORMALIZE, heads=heads, head_size=head_size, **weight)

    def linear(
        self,
        x: Hidden,
        weight: Fields,
        activation: Activation | None = None,
        residual: Hidden | None = None,
    ) -> Hidden:
        delta = self._low_rank(x, weight) if "lora" in weight else 0
        prepared = _prepared(x, weight)
        return self._product(prepared, weight, activation, residual, y=x, delta_rows=delta)

    def concat(self, parts: Sequence[Hidden]) -> Hidden:
        out = parts[0].like(sum(part.width for part in parts))
        for index, part in enumerate(parts):
            part.record(records.CONCAT, out, column=sum(each.width for each in parts[:index]))
        return out

    def columns(self, x: Hidden, start: int, width: int) -> Hidden:
        return x.view(start, width)

    def scale(self, x: Hidden, factor: float, residual: Hidden | None = None) -> Hidden:
        return self._pointwise(x, residual, scale=factor)

    def gate(
        self,
        x: Hidden,
        gate: Hidden,
        activation: Activation | None = None,
        residual: Hidden | None = None,
    ) -> Hidden:
        return self._pointwise(x, residual, y=gate, activation=ACTIVATIONS[activation], scale=1)

    def soft_cap(self, x: Hidden, cap: float) -> Hidden:
        function = self._compiled(pointwise.apply)
        return x.record(records.POINTWISE, function=function, scale=1, softcap=cap)

    def attention(
        self, batch: RecordedBatch, qkv: Hidden, spec: AttentionSpec, sinks: Buffer | None = None
    ) -> Hidden:
        names = ("heads", "kv_heads", "head_size", "scale", "window", "softcap")
        fields = {name: getattr(spec, name) for name in names} | _cache_fields(batch, spec)
        pool = batch.pools[fields["group"]]
        page = page_layout(pool.group.attention[0])
        fields |= {"format": FORMATS[page.dtype], "values": page.values, "page_bytes": page.size}
        with caching_in(self._state_dir):
            fields["function"] = product_kernel(page, values=False).address
            fields["value_function"] = product_kernel(page, values=True).address
        if (rope := pool.ropes.get(spec.rope)) is not None:
            fields |= {"rope": rope, "rope_size": rope.shape[1]}
        if spec.rope_axes:
            fields["rope_axes"] = np.array(spec.rope_axes, np.int32)
        if not spec.shared:
            qkv.record(records.STORE_KV, splits=spec.kv_heads, **fields)
        out = qkv.like(spec.heads * spec.head_size)
        return qkv.record(records.ATTEND, out, bias=0 if sinks is None else sinks, **fields)

    def encoder_attention(
        self,
        batch: RecordedBatch,
        qkv: Hidden,
        spec: EncoderAttentionSpec,
        rope: Buffer | None = None,
        distance_bias: Buffer | None = None,
    ) -> Hidden:
        page = PageLayout("fp32", spec.head_size)
        fields: Fields = {name: getattr(spec, name) for name in ("heads", "head_size", "scale")}
        fields |= {"window": spec.reach, "values": page.values, "page_bytes": page.size}
        fields["function"] = self._compiled(attend_both_ways)
        with caching_in(self._state_dir):
            fields["key_function"] = product_kernel(page, values=False).address
            fields["value_function"] = product_kernel(page, values=True).address
        if rope is not None:
            fields |= {"rope": rope, "rope_size": spec.head_size}
        if distance_bias is not None:
            fields["bias"] = distance_bias
        return qkv.record(records.ATTEND_BOTH_WAYS, qkv.like(spec.heads * spec.head_size), **fields)

    def experts(
        self,
        x: Hidden,
        logits: Hidden,
        weights: tuple[Fields, Fields],
        spec: ExpertsSpec,
        scales: Buffer | None = None,
        residual: Hidden | None = None,
    ) -> Hidden:
        up, down = weights
        mix: Fields = {"experts": spec.count, "band_rows": band_rows(max(x.width, down["inputs"]))}
        route: Fields = {"function": self._compiled(experts.route), "normalize": spec.normalize}
        factors = 0 if scales is None else scales
        logits.record(records.ROUTE, scales=factors, top_k=spec.top_k, **route, **mix)
        inner = self._product(_prepared(x, up, spec.top_k, **mix), up, spec.activation, None, **mix)
        results = self._product(_prepared(inner, down, **mix), down, None, None, **mix)
        combine: Fields = {"function": self._compiled(experts.combine), "top_k": spec.top_k}
        out = residual or x.like(x.width)
        return results.record(records.COMBINE, out, accumulate=residual is not None, **combine)

    def causal_conv(
        self,
        batch: RecordedBatch,
        x: Hidden,
        weight: Buffer,
        spec: ConvSpec,
        activation: Activation | None = None,
    ) -> Hidden:
        fields = _cache_fields(batch, spec)
        fields["function"] = self._compiled(recurrent.convolve)
        fields |= {"splits": -(-x.width // CONV_CHANNELS), "activation": ACTIVATIONS[activation]}
        return x.record(records.CONVOLVE, x.like(x.width), weight=weight, taps=spec.taps, **fields)

    def linear_attention(
        self, batch: RecordedBatch, qkv: Hidden, gates: Hidden, weight: Buffer, spec: RecurrentSpec
    ) -> Hidden:
        fields = _cache_fields(batch, spec) | {"function": self._compiled(recurrent.recur)}
        fields |= dict(zip(("column", "key_column", "value_column"), spec.columns, strict=True))
        fields |= {"heads": spec.heads, "kv_heads": spec.key_heads, "tiled": spec.tiled}
        fields |= {"head_size": spec.key_size, "value_size": spec.value_size}
        out = qkv.like(spec.heads * spec.value_size)
        delta = spec.rule == "delta"
        return qkv.record(records.RECUR, out, gates, weight=weight, delta=delta, **fields)

    def select_hidden(self, batch: RecordedBatch, x: Hidden) -> Hidden:
        return x.record(records.GATHER, Hidden(x.width, x.calls, records.SELECTED))

    def select_logit_rows(self, batch: RecordedBatch, selected: Hidden) -> Hidden:
        out = Hidden(selected.width, selected.calls, records.SAMPLES)
        return selected.record(records.GATHER, out)

    def _product(
        self,
        x: Hidden,
        weight: Fields,
        activation: Activation | None,
        residual: Hidden | None,
        **more: Any,
    ) -> Hidden:
        fields = self._op_fields(weight, multiply_kernel)
        fields |= {"accumulate": residual is not None, "activation": ACTIVATIONS[activation]}
        return x.record(records.LINEAR, residual or x.like(weight["outputs"]), **fields, **more)

    def _low_rank(self, x: Hidden, weight: Fields) -> Hidden:
        """Return what the adapters add to the weight's product. Only their rows are written."""
        table: AdapterTable = weight["lora"]
        fields: Fields = {"weight": table.entries, "modules": table.entries.shape[1]}
        fields["function"] = self._compiled(lora.add_low_rank)
        with caching_in(self._state_dir):
            fields["value_function"] = lora.product_kernel(table.dtype).address
        return x.record(records.LORA, x.like(self.count_outputs(weight)), **fields)

    def _pointwise(self, x: Hidden, residual: Hidden | None, **fields: Any) -> Hidden:
        fields |= {"function": self._compiled(pointwise.apply), "accumulate": residual is not None}
        return x.record(records.POINTWISE, residual or x.like(x.width), **fields)

    def _compiled(self, function: Callable[..., None]) -> int:
        """A kernel that only some families need is compiled when the first of them loads."""
        with caching_in(self._state_dir):
            return int(compile_variant(function).address)

    def _op_fields(self, weight: Fields, kernel: Callable[[str], Any]) -> Fields:
        fields = {k: v for k, v in weight.items() if k not in NOT_FOR_OP}
        if layout := weight.get("layout"):
            with caching_in(self._state_dir):
                fields["function"] = kernel(layout).address
            fields["block_bytes"] = Layout.parse(layout).block_bytes
        return fields


def _cache_fields(batch: RecordedBatch, spec: CacheSpec) -> Fields:
    pools = batch.pools
    group, place = locate([pool.group for pool in pools], spec)
    blocks = pools[group].blocks
    start = sum(layer_bytes(pools[group].group)[:place])
    return {"group": group, "kv": blocks[0, start:], "block_bytes": blocks.shape[1]}


def _prepared(x: Hidden, weight: Fields, top_k: int = 0, **fields: Any) -> Hidden:
    """Round `x` as its product needs. With `top_k`, also sort copies of its rows by expert."""
    kind, words = weight["format"], x.width
    if kind == records.INT16:
        words = fixed_point.row_words(x.width)
    elif kind == records.QUANTIZED:
        layout = Layout.parse(weight["layout"])
        words = weight["depth"] * (layout.block if layout.fp8 else layout.groups * X_WORDS)
        fields |= {"zero": layout.zero, "runs": 0 if layout.fp8 else layout.runs}
        fields |= {"order": weight.get("order", 0), "scales": weight.get("gains", 0)}
    elif not top_k:
        return x
    out = Hidden(words, x.calls, x.extent, top_k or x.fanout)
    return x.record(records.ROUND, out, format=kind, top_k=top_k, **fields)
