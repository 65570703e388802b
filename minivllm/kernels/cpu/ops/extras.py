"""Hand a batch's steering and scoring to the compiled code, and read the scores back."""

import numpy as np

from minivllm.kernels.batch import Batch
from minivllm.kernels.cpu.simd import records
from minivllm.kernels.cpu.simd.memory import address
from minivllm.wire.messages import MAX_TOP_LOGPROBS, Logprobs


class Extras:
    def __init__(self, samples: int) -> None:
        self._tokens = np.zeros((samples, MAX_TOP_LOGPROBS), np.int32)
        self._logprobs = np.zeros((samples, MAX_TOP_LOGPROBS + 1), np.float32)
        self.records = np.zeros(samples, records.EXTRA)
        self.records["top_tokens"] = list(map(address, self._tokens))
        self.records["logprobs"] = list(map(address, self._logprobs))

    def fill(self, batch: Batch) -> None:
        self.records["adjusted"] = self.records["scored"] = 0
        for sample, how in batch.adjustment.items():
            record = self.records[sample]
            record["adjusted"], record["edits"] = True, len(how.tokens)
            record["edit_tokens"], record["mask"] = address(how.tokens), address(how.mask)
            record["penalties"], record["shifts"] = address(how.penalties), address(how.shifts)
        for sample, asked in batch.logprob_requests.items():
            record = self.records[sample]
            record["scored"], record["top"], record["token"] = True, asked.top, asked.token

    def read(self, batch: Batch) -> dict[int, Logprobs]:
        logprobs = {}
        for sample, asked in batch.logprob_requests.items():
            *top, own = self._logprobs[sample, : asked.top + 1].tolist()
            logprobs[sample] = (own, self._tokens[sample, : asked.top].tolist(), top)
        return logprobs
