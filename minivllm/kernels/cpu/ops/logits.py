"""Logits processing (penalties, bias and grammar masks) and logprobs, for one row of logits."""

import numpy as np

from minivllm.kernels.batch import Batch
from minivllm.kernels.cpu.simd import records, vector
from minivllm.kernels.cpu.simd.machine import Pointer, floats, int32s, kernel
from minivllm.kernels.cpu.simd.memory import address
from minivllm.kernels.cpu.simd.records import SampleOptions
from minivllm.kernels.cpu.simd.vector import LANES, load, splat, store
from minivllm.wire.messages import MAX_TOP_LOGPROBS, Logprobs


@kernel
def adjust(raw: Pointer, logits: Pointer, size: int, options: SampleOptions) -> None:
    for at in range(0, size, LANES):
        store(logits, at, load(raw, at))
    for edit in range(options.edits):
        token = int32s(options.edit_tokens)[edit]
        penalty = floats(options.penalties)[edit]
        penalized = logits[token] / penalty if logits[token] > 0 else logits[token] * penalty
        logits[token] = penalized + floats(options.shifts)[edit]
    if options.mask:
        for first in range(0, size, 32):
            word = int32s(options.mask)[first // 32]
            if word != -1:
                for bit in range(min(32, size - first)):
                    if not word >> bit & 1:
                        logits[first + bit] = -np.inf


@kernel
def gather_logprobs(logits: Pointer, size: int, token: int, options: SampleOptions) -> None:
    """Write the logprobs of the `options.top` likeliest tokens, and after them that of `token`."""
    highest = splat(-np.inf)
    for at in range(0, size, LANES):
        highest = vector.maximum(vector.first_lanes(load(logits, at), size - at, -np.inf), highest)
    top = vector.lane_max(highest)
    total = splat(0)
    for at in range(0, size, LANES):
        total = total + vector.first_lanes(vector.exp(load(logits, at) - splat(top)), size - at, 0)
    found = floats(options.logprobs)
    if options.top:
        _top_tokens(logits, size, options.top, int32s(options.top_tokens), found)
    found[options.top] = logits[token]
    for index in range(options.top + 1):
        found[index] = found[index] - top - np.log(np.float64(vector.lane_sum(total)))


@kernel
def _top_tokens(logits: Pointer, size: int, count: int, tokens: Pointer, best: Pointer) -> None:
    """Find the top `count` by an insertion sort that most vectors skip. Ties go to the lower id."""
    for rank in range(count):
        tokens[rank], best[rank] = 0, -np.inf
    for at in range(0, size, LANES):
        if vector.lane_max(load(logits, at)) <= best[count - 1]:
            continue
        for token in range(at, min(at + LANES, size)):
            rank = count - 1
            if logits[token] > best[rank]:
                while rank and logits[token] > best[rank - 1]:
                    tokens[rank], best[rank] = tokens[rank - 1], best[rank - 1]
                    rank -= 1
                tokens[rank], best[rank] = token, logits[token]


class OptionsBuffer:
    """Passes a batch's adjustments and logprob requests to the kernels, and logprobs back."""

    def __init__(self, samples: int) -> None:
        self._tokens = np.zeros((samples, MAX_TOP_LOGPROBS), np.int32)
        self._logprobs = np.zeros((samples, MAX_TOP_LOGPROBS + 1), np.float32)
        self.records = np.zeros(samples, records.SAMPLE_OPTIONS)
        self.records["top_tokens"] = list(map(address, self._tokens))
        self.records["logprobs"] = list(map(address, self._logprobs))

    def fill(self, batch: Batch) -> None:
        self.records["adjusted"] = self.records["wants_logprobs"] = 0
        for sample, adjustment in batch.adjustments.items():
            record = self.records[sample]
            record["adjusted"] = True
            record["edits"] = len(adjustment.tokens)
            record["edit_tokens"] = address(adjustment.tokens)
            record["penalties"] = address(adjustment.penalties)
            record["shifts"] = address(adjustment.shifts)
            record["mask"] = address(adjustment.mask)
        for sample, request in batch.logprob_requests.items():
            record = self.records[sample]
            record["wants_logprobs"] = True
            record["top"] = request.top
            record["token"] = request.token

    def not_finite(self, batch: Batch) -> set[int]:
        return set(self.records["not_finite"][: batch.sample_count].nonzero()[0].tolist())

    def read(self, batch: Batch) -> dict[int, Logprobs]:
        logprobs = {}
        for sample, request in batch.logprob_requests.items():
            *top, own = self._logprobs[sample, : request.top + 1].tolist()
            logprobs[sample] = (own, self._tokens[sample, : request.top].tolist(), top)
        return logprobs
