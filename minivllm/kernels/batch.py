"""One step's input: the tokens of several sequences, packed end to end with no padding."""

import struct
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from minivllm.kernels.noise import position_key

BLOCK_SIZE = 32  # tokens per block of the KV pool

# The rows of one sequence: the first, how many, and the first one's position in the sequence.
SPAN = np.dtype([("row", "i8"), ("length", "i8"), ("start", "i8")])
# A token to sample from the logits of a row, named by its index in `Batch.selected`.
SAMPLE = np.dtype(
    [
        ("selected", "i8"),
        ("temperature", "f8"),
        ("top_k", "i8"),
        ("top_p", "f8"),
        ("min_p", "f8"),
        ("key", "u8"),
    ]
)
_SPAN_BYTES, _SAMPLE_BYTES = struct.Struct("3q"), struct.Struct("qdqddQ")
MIN_LOGIT_ROWS = 64  # a step has room for the logits of at least this many rows


@dataclass(frozen=True)
class LogitsAdjustment:
    """Changes to a draw's logits. Each of `tokens` is made worse by a factor, then shifted."""

    tokens: NDArray[np.int32]
    penalties: NDArray[np.float32]
    shifts: NDArray[np.float32]
    mask: NDArray[np.int32] | None  # a bit for each token, set if it may be drawn

    def allows(self, token: int) -> bool:
        return self.mask is None or bool(self.mask[token // 32] >> token % 32 & 1)

    def resized(self, vocabulary: int) -> "LogitsAdjustment":
        """For a model whose vocabulary is padded to another size."""
        selected, mask, words = self.tokens < vocabulary, self.mask, -(-vocabulary // 32)
        if mask is not None and len(mask) != words:
            mask = np.pad(mask, (0, words))[:words]
        return LogitsAdjustment(
            self.tokens[selected], self.penalties[selected], self.shifts[selected], mask
        )


@dataclass(frozen=True)
class LogprobsRequest:
    """Asks for logprobs at a draw: the model's own, before any steering or temperature."""

    top: int
    token: int = -1  # the one to score; -1 is the one that is drawn


def pending_sample(index: int) -> int:
    """Stands for the token of the previous run's draw `index`, while that run is not done."""
    return -1 - index


class Batch:
    """Refilled for every step. The arrays never move, so a backend may keep their addresses."""

    def __init__(self, max_rows: int, max_sequences: int, max_length: int) -> None:
        self.max_length = max_length
        self.tokens = np.zeros(max_rows, np.int32)
        self.positions = np.zeros(max_rows, np.int32)
        self.owners = np.zeros(max_rows, np.int32)  # each row's index in `spans` and `tables`
        self.spans = np.zeros(max_sequences, SPAN)
        self.tables = np.zeros((max_sequences, -(-max_length // BLOCK_SIZE)), np.int32)
        self.selected = np.zeros(max_rows, np.int32)  # the rows whose last hidden state is needed
        self.samples = np.zeros(max(max_sequences, min(max_rows, MIN_LOGIT_ROWS)), SAMPLE)
        # Through these, one element is written several times as fast.
        self._tokens, self._positions = self.tokens.data, self.positions.data
        self._owners, self._selected = self.owners.data, self.selected.data
        self._spans, self._samples = self.spans.view("B").data, self.samples.view("B").data
        self.clear()

    def clear(self) -> None:
        self.row_count = self.span_count = self.selected_count = self.sample_count = 0
        self.adjustment: dict[int, LogitsAdjustment] = {}  # by draw, as is the next
        self.logprob_requests: dict[int, LogprobsRequest] = {}
        self.pools = False  # whether the host wants the kept rows' hidden states

    def add_prefill(self, tokens: list[int], start: int, table: NDArray[np.int32]) -> None:
        rows = slice(self.row_count, self.row_count + len(tokens))
        self.tokens[rows] = tokens
        self.positions[rows] = np.arange(start, start + len(tokens))
        self.owners[rows] = self.span_count
        self._add_span(len(tokens), start, table)

    def add_decode(self, token: int, position: int, table: NDArray[np.int32]) -> None:
        row = self.row_count
        self._tokens[row], self._positions[row] = token, position
        self._owners[row] = self.span_count
        self._add_span(1, position, table)

    def add_sample(
        self,
        temperature: float,
        top_k: int,
        top_p: float,
        stream: int,
        min_p: float = 0,
        back: int = 0,
    ) -> int:
        """Ask for the token after the last row added, or one `back` from it. Returns its index."""
        row = self.row_count - 1 - back
        if top_k == 1 or top_p == 0:
            temperature = 0
        key = position_key(stream, self._positions[row] + 1) if temperature else 0
        return self._sample(row, temperature, top_k, top_p, min_p, key)

    def add_prompt_logprob(self, row: int, logprob_requests: LogprobsRequest) -> None:
        """Ask for the logprob of a token that is known to follow `row`."""
        self.logprob_requests[self._sample(row, 0, 0, 1, 0, 0)] = logprob_requests

    def add_pooled(self, count: int) -> slice:
        """Ask for the hidden states of the last rows added. Returns their place in the outcome."""
        place = slice(self.selected_count, self.selected_count + count)
        self.selected[place] = np.arange(self.row_count - count, self.row_count)
        self.selected_count, self.pools = place.stop, True
        return place

    def indices(self) -> tuple[NDArray[np.integer], ...]:
        """The tokens, their positions, the kept rows, and which of those each draw is from."""
        rows, logit_rows = self.row_count, self.samples["selected"][: self.sample_count]
        return (
            self.tokens[:rows],
            self.positions[:rows],
            self.selected[: self.selected_count],
            logit_rows,
        )

    def _sample(self, row: int, *how: float) -> int:
        self._selected[self.selected_count] = row
        _SAMPLE_BYTES.pack_into(
            self._samples, self.sample_count * SAMPLE.itemsize, self.selected_count, *how
        )
        self.selected_count += 1
        self.sample_count += 1
        return self.sample_count - 1

    def _add_span(self, length: int, start: int, table: NDArray[np.int32]) -> None:
        at = self.span_count * SPAN.itemsize
        _SPAN_BYTES.pack_into(self._spans, at, self.row_count, length, start)
        self.tables[self.span_count, : len(table)] = table
        self.span_count += 1
        self.row_count += length
