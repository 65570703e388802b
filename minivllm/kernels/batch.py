"""One step's input to a backend: the tokens of several sequences, end to end with no padding.

A *row* is one token of the step. `Batch` holds what vLLM has in its input batch, attention metadata
and sampling metadata.
"""

import struct
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from minivllm.kernels.noise import position_key

BLOCK_SIZE = 32  # tokens per block of the KV pool
NO_BLOCK = -1  # in a block table, where a cache group keeps nothing
ROPE_AXES = 3  # of M-RoPE: time, height and width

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
class PendingToken:
    """How a sequence's last token is penalized, where the host does not know yet which it is."""

    sample: int  # its index in the previous run
    penalty: float
    shifts: NDArray[np.float32]  # if it is each of the adjustment's tokens; last, if it is another


@dataclass(frozen=True)
class LogitsAdjustment:
    """Changes to one sample's logits: each of `tokens` is penalized by a factor, then shifted."""

    tokens: NDArray[np.int32]
    penalties: NDArray[np.float32]
    shifts: NDArray[np.float32]
    mask: NDArray[np.int32] | None  # a bit for each token, set if it may be sampled
    pending: PendingToken | None = None  # only where runs overlap, as on a GPU

    def allows(self, token: int) -> bool:
        return self.mask is None or bool(self.mask[token // 32] >> token % 32 & 1)

    def resized(self, vocabulary: int) -> "LogitsAdjustment":
        """Return a copy for a model whose vocabulary is padded to another size."""
        known = self.tokens < vocabulary
        words = -(-vocabulary // 32)
        mask = self.mask
        if mask is not None and len(mask) != words:
            mask = np.pad(mask, (0, words))[:words]
        return LogitsAdjustment(self.tokens[known], self.penalties[known], self.shifts[known], mask)


@dataclass(frozen=True)
class LogprobsRequest:
    """Asks for logprobs with a sample: the model's own, before any adjustment or temperature."""

    top: int
    token: int = -1  # the token whose logprob is wanted; -1 is the one that is sampled


def pending_sample(index: int) -> int:
    """Return a placeholder for the token of sample `index` of the previous, unfinished run."""
    return -1 - index  # its own inverse


class Batch:
    """Arrays that are refilled for every step. They never move, so a backend may keep addresses."""

    def __init__(self, max_rows: int, max_sequences: int, max_length: int, groups: int = 1) -> None:
        self.max_length = max_length
        self.tokens = np.zeros(max_rows, np.int32)
        self.positions = np.zeros(max_rows, np.int32)
        self.owners = np.zeros(max_rows, np.int32)  # each row's index in `spans`
        self._extras = np.zeros((3 + ROPE_AXES, max_rows), np.int32)  # all 0 for a row of text
        self.token_types = self._extras[0]
        self.adapters = self._extras[1]  # each row's slot
        self.lookahead = self._extras[2]  # how many later rows each row attends to
        self.rope_shifts = self._extras[3:]  # for each axis, the rope position less the position
        self.spans = np.zeros(max_sequences, SPAN)
        max_blocks = -(-max_length // BLOCK_SIZE)
        self.tables = np.zeros((groups, max_sequences, max_blocks), np.int32)  # by cache group
        self.selected = np.zeros(max_rows, np.int32)  # the rows whose last hidden state is needed
        self.samples = np.zeros(max(max_sequences, min(max_rows, MIN_LOGIT_ROWS)), SAMPLE)
        # A memoryview writes one element several times as fast as numpy does.
        self._tokens = self.tokens.data
        self._positions = self.positions.data
        self._owners = self.owners.data
        self._selected = self.selected.data
        self._spans = self.spans.view("B").data
        self._samples = self.samples.view("B").data
        self.row_count = 0
        self.clear()

    def clear(self) -> None:
        self._extras[:, : self.row_count] = 0
        self.embeddings: list[tuple[int, NDArray[np.float32]]] = []  # a first row, and vectors
        self.adapted = False  # whether any row has an adapter
        self.row_count = self.span_count = self.selected_count = self.sample_count = 0
        self.adjustments: dict[int, LogitsAdjustment] = {}  # by sample index, as is the next
        self.logprob_requests: dict[int, LogprobsRequest] = {}
        self.pools = False  # whether the host wants the selected rows' hidden states

    def add_prefill(self, tokens: list[int], start: int, table: NDArray[np.int32]) -> None:
        rows = slice(self.row_count, self.row_count + len(tokens))
        self.tokens[rows] = tokens
        self.positions[rows] = np.arange(start, start + len(tokens))
        self.owners[rows] = self.span_count
        self._add_span(len(tokens), start, table)

    def add_decode(self, token: int, position: int, table: NDArray[np.int32]) -> None:
        row = self.row_count
        self._tokens[row] = token
        self._positions[row] = position
        self._owners[row] = self.span_count
        self._add_span(1, position, table)

    def set_adapter(self, slot: int) -> None:
        """Give the last span an adapter. Slot 0 is the base model."""
        self.adapters[self._last_span()[0] : self.row_count] = slot
        self.adapted |= slot > 0

    def set_token_type(self, position: int, token_type: int) -> None:
        """Set the type of the last span's tokens, from `position` on."""
        self.token_types[self._rows(position, 0).start : self.row_count] = token_type

    def give_embeddings(self, position: int, vectors: NDArray[np.float32]) -> None:
        """Give the embeddings of some rows of the last span, for `Ops.merge_embeddings`."""
        first = self._rows(position, len(vectors)).start
        self.embeddings.append((first, np.ascontiguousarray(vectors, np.float32)))

    def see_each_other(self, position: int, count: int) -> None:
        """Let a run of the last span's rows attend to each other, in both directions."""
        self.lookahead[self._rows(position, count)] = np.arange(count)[::-1]

    def shift_rope(self, delta: int) -> None:
        """Move the rope positions of the whole last span, on every axis."""
        self.rope_shifts[:, self._last_span()[0] : self.row_count] = delta

    def set_rope_positions(self, position: int, axes: NDArray[np.int32]) -> None:
        """`axes` is [ROPE_AXES, rows], for rows of the last span. Each must be below max_length."""
        rows = self._rows(position, axes.shape[1])
        self.rope_shifts[:, rows] = axes - self.positions[rows]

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
        return self._append_sample(row, temperature, top_k, top_p, min_p, key)

    def add_prompt_logprob(self, row: int, request: LogprobsRequest) -> None:
        """Ask for the logprob of a token that is known to follow `row`."""
        self.logprob_requests[self._append_sample(row, 0, 0, 1, 0, 0)] = request

    def add_pooled(self, count: int, back: int = 0) -> slice:
        """Ask for the hidden states of the last rows added, or of those that end `back` before.

        Returns their place in the outcome.
        """
        added = slice(self.selected_count, self.selected_count + count)
        self.selected[added] = np.arange(self.row_count - count, self.row_count) - back
        self.selected_count += count
        self.pools = True
        return added

    def indices(self) -> tuple[NDArray[np.integer], ...]:
        """Return the tokens, positions and selected rows, and each sample's index in the last."""
        rows = self.row_count
        selected = self.selected[: self.selected_count]
        logit_rows = self.samples["selected"][: self.sample_count]
        return self.tokens[:rows], self.positions[:rows], selected, logit_rows

    def _last_span(self) -> tuple[int, ...]:
        return _SPAN_BYTES.unpack_from(self._spans, (self.span_count - 1) * SPAN.itemsize)

    def _rows(self, position: int, count: int) -> slice:
        """Return the rows of `count` positions of the last span."""
        row, length, start = self._last_span()
        if not start <= position <= start + length - count:
            raise ValueError(f"{count} rows from position {position} do not lie in the last span")
        return slice(row + position - start, row + position - start + count)

    def _append_sample(self, row: int, *fields: float) -> int:
        """`fields` are those of SAMPLE, from the temperature on."""
        self._selected[self.selected_count] = row
        at = self.sample_count * SAMPLE.itemsize
        _SAMPLE_BYTES.pack_into(self._samples, at, self.selected_count, *fields)
        self.selected_count += 1
        self.sample_count += 1
        return self.sample_count - 1

    def _add_span(self, length: int, start: int, table: NDArray[np.int32]) -> None:
        """`table` has a row for each cache group, or one for all of them."""
        at = self.span_count * SPAN.itemsize
        _SPAN_BYTES.pack_into(self._spans, at, self.row_count, length, start)
        self.tables[:, self.span_count, : table.shape[-1]] = table
        self.span_count += 1
        self.row_count += length
