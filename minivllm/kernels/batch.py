"""One step's input: the tokens of several sequences, packed end to end with no padding."""

import numpy as np
from numpy.typing import NDArray

from minivllm.kernels.noise import position_key

BLOCK_SIZE = 32  # tokens per block of the KV pool

# The rows of one sequence: the first, how many, and the first one's position in the sequence.
SPAN = np.dtype([("row", "i8"), ("length", "i8"), ("start", "i8")])
# A token to sample from the logits of `row`.
DRAW = np.dtype(
    [("row", "i8"), ("temperature", "f8"), ("top_k", "i8"), ("top_p", "f8"), ("key", "u8")]
)


def earlier_draw(index: int) -> int:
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
        self.draws = np.zeros(max_sequences, DRAW)
        self.clear()

    def clear(self) -> None:
        self.row_count = self.span_count = self.draw_count = 0

    def add_prefill(self, tokens: list[int], start: int, table: NDArray[np.int32]) -> None:
        rows = slice(self.row_count, self.row_count + len(tokens))
        self.tokens[rows] = tokens
        self.positions[rows] = np.arange(start, start + len(tokens))
        self.owners[rows] = self.span_count
        self._add_span(len(tokens), start, table)

    def add_decode(self, token: int, position: int, table: NDArray[np.int32]) -> None:
        row = self.row_count
        self.tokens[row], self.positions[row], self.owners[row] = token, position, self.span_count
        self._add_span(1, position, table)

    def add_draw(self, temperature: float, top_k: int, top_p: float, stream: int) -> None:
        """Ask for the token that follows the last row added."""
        row = self.row_count - 1
        if top_k == 1 or top_p == 0:
            temperature = 0
        key = position_key(stream, int(self.positions[row]) + 1)
        self.draws[self.draw_count] = (row, temperature, top_k, top_p, key)
        self.draw_count += 1

    def _add_span(self, length: int, start: int, table: NDArray[np.int32]) -> None:
        self.spans[self.span_count] = (self.row_count, length, start)
        self.tables[self.span_count, : len(table)] = table
        self.span_count += 1
        self.row_count += length
