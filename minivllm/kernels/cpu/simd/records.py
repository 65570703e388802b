"""The structs (numpy records) through which Python describes a forward pass to compiled code."""

from typing import Any

import numpy as np

Op = Any  # one record of OP
Step = Any  # one record of STEP
SampleOptions = Any  # one record of SAMPLE_OPTIONS

# Op.kind
EMBED, NORMALIZE, ROUND, LINEAR, STORE_KV, ATTEND, GATHER, CONCAT, SAMPLE, GIVEN = range(10)
MERGE = 10
# These have a `function` of their own.
POINTWISE, ROUTE, COMBINE, CONVOLVE, RECUR, ATTEND_BOTH_WAYS, LORA = range(11, 18)
TOKENS, SELECTED, SAMPLES = range(3)  # Op.extent: what the output has a row for
F32, BF16, F16, INT16, QUANTIZED = range(5)  # Op.format
IDENTITY, GELU_TANH, SILU, SIGMOID, SWIGLU_OAI, GELU = range(6)  # Op.activation
BY_TOKEN, BY_POSITION, BY_TYPE = range(3)  # Op.index: what picks a row of an embedding table


def _record(integers: str, floats: str = "") -> np.dtype[np.void]:
    fields = [(name, "i8") for name in integers.split()] + [(name, "f8") for name in floats.split()]
    return np.dtype(fields)


# One operation, like a node of a ggml graph. Each kind reads only the fields that it needs.
# Addresses are integers, with 0 for none; strides count floats.
OP = _record(
    "kind extent fanout splits"
    " x x_stride x_width y y_stride y_width out out_stride out_width accumulate"
    " weight format depth panels scales bias gated activation centred index column"
    " function block_bytes zero runs order"  # for QUANTIZED; `function` is its compiled kernel
    " kv page_bytes values value_function rope rope_size heads kv_heads head_size window"
    " group tables query_tiles taps value_size delta tiled key_column value_column"
    " experts top_k normalize band_rows bands slots shares rope_axes key_function"
    " delta_rows delta_rows_stride delta_rows_width adapters adapter_tiles adapter_rows modules",
    floats="epsilon scale softcap",
)

# The counts of the present step, and the addresses of the `Batch` and of working memory.
STEP = _record(
    "rows spans selected_count samples threads pool_size first_op end_op"
    " tokens positions owners selected span_table table_stride sampled"
    " token_types lookahead rope_shifts rope_stride"
    " embeddings"  # for each row, the address of its given embedding; 0 if the step has none
)

# What a sample asks for besides a token.
SAMPLE_OPTIONS = _record(
    "adjusted edits edit_tokens penalties shifts mask"  # as in `LogitsAdjustment`
    " wants_logprobs top token top_tokens logprobs"  # as in `LogprobsRequest`, then two outputs
    " not_finite"  # an output too, as in `Outcome`
)
