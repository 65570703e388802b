"""Emit LLVM IR that reads one block of a quantized panel: its codes, its scales and its mins."""

from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from minivllm.kernels.cpu.matmul.tile import PANEL
from minivllm.kernels.cpu.quantized.layout import VECTOR_BYTES, Layout
from minivllm.kernels.cpu.simd.machine import I8, I32, I64, call
from minivllm.kernels.cpu.simd.vector import AVX512, FEATURES, FLOATS, INTS, LANES, SHORTS

BYTES = ir.VectorType(I8, VECTOR_BYTES)
HALVES = ir.VectorType(ir.HalfType(), LANES)
FP8_FACTOR = 256.0
SHUFFLE = "llvm.x86.avx512.pshuf.b.512" if AVX512 else "llvm.x86.avx2.pshuf.b"


@dataclass(frozen=True)
class Block:
    """`group` arguments are LLVM values. Each method returns a vector for one half of the panel."""

    builder: Any
    layout: Layout
    start: Any  # a pointer to bytes

    def scales(self, half: int, at: int = 0) -> Any:
        kind, builder = self.layout.scale_type, self.builder
        at += half * self.layout.scale_bytes // 2
        if kind == "float32":
            return self._load(FLOATS, at)
        if kind == "float16":
            return builder.fpext(self._load(HALVES, at), FLOATS)
        wide = builder.zext(self._load(SHORTS, at), INTS)
        return builder.bitcast(builder.shl(wide, INTS(16)), FLOATS)

    def sub_scales(self, group: Any, run: int, half: int) -> Any:
        """As int8."""
        count = self.layout.sub_scales
        at = self.layout.sub_scales_at + run % count * PANEL + half * LANES
        return self._load(ir.VectorType(I8, LANES), at, group, count * PANEL)

    def mins(self, group: Any, half: int) -> Any:
        """What is subtracted from each weight of a group."""
        layout, builder = self.layout, self.builder
        mins = self.scales(half, layout.scale_bytes if layout.mins else 0)
        if not layout.sub_mins:
            return mins
        stride = PANEL if layout.sub_mins > 1 else 0
        sub = self._load(ir.VectorType(I8, LANES), layout.sub_mins_at + half * LANES, group, stride)
        return builder.fmul(mins, builder.sitofp(builder.sext(sub, INTS), FLOATS))

    def values(self, group: Any, quad: int, half: int) -> Any:
        """Four unsigned bytes for each column."""
        bits, builder = self.layout.bits, self.builder
        index = 2 * quad + half
        if bits == 8:
            return builder.bitcast(self._vector(group, index), BYTES)
        high_bits = bits - 4
        codes = self._field(self._vector(group, 2 * high_bits + quad), 4 * half, 4, 0)
        if high_bits:
            vector, place = divmod(index * high_bits, 8)
            codes = builder.or_(
                codes, self._field(self._vector(group, vector), place, high_bits, 4)
            )
        codes = builder.bitcast(codes, BYTES)
        return self._look_up(codes) if self.layout.table else codes

    def fp8(self, depth: Any, half: int) -> Any:
        """One depth's FP8 values over FP8_FACTOR: moved into a float16, they have that exponent."""
        builder = self.builder
        at = self.layout.header_bytes + half * LANES
        codes = builder.sext(self._load(ir.VectorType(I8, LANES), at, depth, PANEL), SHORTS)
        halves = builder.and_(builder.shl(codes, SHORTS(7)), SHORTS(~0x4000))
        return builder.fpext(builder.bitcast(halves, HALVES), FLOATS)

    def _field(self, words: Any, start: int, width: int, to: int) -> Any:
        """In each byte, move `width` bits from `start` to `to`, and clear the rest."""
        shift = self.builder.lshr if start > to else self.builder.shl
        mask = ((1 << width) - 1 << to) * 0x01010101
        return self.builder.and_(shift(words, INTS(abs(start - to))), INTS(mask))

    def _look_up(self, codes: Any) -> Any:
        builder, entries = self.builder, list(self.layout.table)
        if ("+avx512bw" if AVX512 else "+avx2") in FEATURES:
            return call(builder, SHUFFLE, BYTES, BYTES(entries * (LANES // 4)), codes)
        table, values = ir.VectorType(I8, 16)(entries), BYTES(None)
        for at in map(I32, range(VECTOR_BYTES)):
            value = builder.extract_element(table, builder.extract_element(codes, at))
            values = builder.insert_element(values, value, at)
        return values

    def _vector(self, group: Any, index: int) -> Any:
        at = self.layout.header_bytes + index * VECTOR_BYTES
        return self._load(INTS, at, group, self.layout.group_bytes)

    def _load(self, kind: Any, at: int, group: Any = None, stride: int = 0) -> Any:
        builder = self.builder
        offset = builder.add(builder.mul(group, I64(stride)), I64(at)) if stride else I64(at)
        pointer = builder.bitcast(builder.gep(self.start, [offset]), kind.as_pointer())
        return builder.load(pointer, align=1)
