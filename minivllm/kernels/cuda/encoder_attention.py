"""An encoder's attention, which reads keys and values from the step itself.

A program takes one head of a *piece*, which starts with each span and at each multiple of QUERIES
among the step's rows. Chunks of keys start at fixed positions of the span, so a query's result does
not depend on its piece.
"""

import triton
import triton.language as tl
from torch import Tensor

from minivllm.kernels.cache_spec import MAX_DISTANCE, EncoderAttentionSpec
from minivllm.kernels.cuda.attention import CHUNK_BYTES, LOG2_E
from minivllm.kernels.cuda.inputs import CudaBatch
from minivllm.kernels.cuda.rope import rotate

FARTHEST = tl.constexpr(MAX_DISTANCE)


def attend(
    batch: CudaBatch,
    qkv: Tensor,
    spec: EncoderAttentionSpec,
    rope: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    inputs = batch.inputs
    if rope is not None:
        rotate(inputs.parts, qkv, spec, rope)
    out = qkv.new_empty(len(qkv), spec.heads * spec.head_size)
    width = max(16, triton.next_power_of_2(spec.head_size))
    # Products in float32 use no tensor cores, and so twice the registers for each byte.
    tile = min(64, max(16, CHUNK_BYTES // (width * qkv.itemsize**2)))
    step = (inputs.parts[name] for name in ("count_rows", "count_spans", "spans", "owners"))
    _attend_both_ways[inputs.sequences + (len(qkv) - 1) // tile, spec.heads](
        *(qkv, qkv.stride(0), bias, out, *step),
        LOG2_E.value * spec.scale,
        REACH=spec.reach,
        HEADS=spec.heads,
        SIZE=spec.head_size,
        WIDTH=width,
        QUERIES=tile,
        CHUNK=tile,
    )
    return out


@triton.jit
def _attend_both_ways(
    qkv: tl.tensor,
    stride: tl.constexpr,
    bias: tl.tensor,
    out: tl.tensor,
    row_count: tl.tensor,
    span_count: tl.tensor,
    spans: tl.tensor,
    owners: tl.tensor,
    scale: tl.constexpr,
    REACH: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    piece, head = tl.program_id(0), tl.program_id(1)
    cut = piece - tl.load(span_count) + 1  # over 0 if the piece starts at a multiple of QUERIES
    row = tl.where(cut > 0, cut * QUERIES, tl.load(spans + 2 * piece, cut <= 0, other=0))
    if row >= tl.load(row_count):
        return
    span = spans + 2 * tl.load(owners + row)
    origin, length = tl.load(span), tl.load(span + 1)
    first = row - origin
    if (cut > 0) & (first == 0):  # the span's own piece starts here
        return
    stop = tl.minimum(length, first + QUERIES - row % QUERIES)
    query, column = (first + tl.arange(0, QUERIES))[:, None], tl.arange(0, WIDTH)[None, :]
    own = qkv + origin.to(tl.int64) * stride + head * SIZE + column
    live = (query < stop) & (column < SIZE)
    q = tl.load(own + query * stride, live, other=0)

    top = tl.full([QUERIES], -1e30, tl.float32)  # finite, for a chunk that a query does not see
    total = tl.zeros([QUERIES], tl.float32)
    acc = tl.zeros([QUERIES, WIDTH], tl.float32)
    start, end = 0, length
    if REACH:
        start, end = tl.maximum(first - REACH, 0) // CHUNK * CHUNK, tl.minimum(stop + REACH, length)
    for begin in range(start, end, CHUNK):
        key = begin + tl.arange(0, CHUNK)
        real = (key < length)[:, None] & (column < SIZE)
        k = tl.load(own + key[:, None] * stride + HEADS * SIZE, real, other=0)
        v = tl.load(own + key[:, None] * stride + 2 * HEADS * SIZE, real, other=0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        distance = key[None, :] - query
        if bias is not None:
            middle = bias + head * (2 * FARTHEST + 1) + FARTHEST
            scores += (
                tl.load(middle + tl.minimum(tl.maximum(distance, -FARTHEST), FARTHEST)) * LOG2_E
            )
        visible = (key < length)[None, :]
        if REACH:
            visible = visible & (tl.abs(distance) <= REACH)
        scores = tl.where(visible, scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp2(scores - higher[:, None])
        rescale = tl.exp2(top - higher)
        top = higher
        total = total * rescale + tl.sum(weights, 1)
        acc = tl.dot(weights.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")
    output = (origin + query).to(tl.int64) * HEADS + head
    tl.store(out + output * SIZE + column, acc / total[:, None], live)
