"""Hand a batch's steering and scoring to the compiled code, and read the scores back."""

import numpy as np

from minivllm.kernels.batch import Batch
from minivllm.kernels.cpu import ops
from minivllm.kernels.cpu.memory import address
from minivllm.wire.parts import MAX_TOP_LOGPROBS, Score


class Extras:
    def __init__(self, draws: int) -> None:
        self._tokens = np.zeros((draws, MAX_TOP_LOGPROBS), np.int32)
        self._logprobs = np.zeros((draws, MAX_TOP_LOGPROBS + 1), np.float32)
        self.records = np.zeros(draws, ops.EXTRA)
        self.records["top_tokens"] = list(map(address, self._tokens))
        self.records["logprobs"] = list(map(address, self._logprobs))

    def fill(self, batch: Batch) -> None:
        self.records["steered"] = self.records["scored"] = 0
        for draw, how in batch.steering.items():
            record = self.records[draw]
            record["steered"], record["edits"] = True, len(how.tokens)
            record["edit_tokens"], record["mask"] = address(how.tokens), address(how.mask)
            record["penalties"], record["shifts"] = address(how.penalties), address(how.shifts)
        for draw, asked in batch.scoring.items():
            record = self.records[draw]
            record["scored"], record["top"], record["token"] = True, asked.top, asked.token

    def read(self, batch: Batch) -> dict[int, Score]:
        scores = {}
        for draw, asked in batch.scoring.items():
            *top, own = self._logprobs[draw, : asked.top + 1].tolist()
            scores[draw] = (own, self._tokens[draw, : asked.top].tolist(), top)
        return scores
