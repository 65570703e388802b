"""One sequence's candidates for one step."""

from collections.abc import Collection
from functools import partial
from typing import Protocol

from minivllm.errors import RequestError
from minivllm.kernels.batch import Batch
from minivllm.kernels.interface import Outcome
from minivllm.wire.messages import ModelRunnerOutput
from minivllm.worker.sequence_state import Collector, SequenceState


class DraftProposal:
    def __init__(self, sequence: SequenceState, room: int, end_tokens: Collection[int]) -> None:
        self.sequence, self.room, self._end_tokens = sequence, room, end_tokens
        self.tokens: list[int] = []
        self._processor = sequence.processor
        self.adjustments = [
            sequence.adjustment()
        ]  # for the draw before each candidate, and the last

    def offer(self, token: int) -> bool:
        """Add a candidate, unless nothing could follow it. Returns whether to offer another."""
        adjustment = self.adjustments[-1]
        if token in self._end_tokens or (adjustment and not adjustment.allows(token)):
            return False
        if self._processor and self.sequence.follows_tokens:
            self._processor = self._processor if self.tokens else self._processor.copy()
            try:
                self._processor.take([token])
            except RequestError:  # if it is the right token, the sequence will meet this itself
                return False
            adjustment = self._processor.adjustment()
        self.tokens.append(token)
        self.adjustments.append(adjustment)
        return len(self.tokens) < self.room

    def add_to(self, batch: Batch) -> Collector:
        known, first = self.sequence.tokens, batch.sample_count
        batch.add_prefill([known[-1], *self.tokens], len(known) - 1, self.sequence.table)
        for index, adjustment in enumerate(self.adjustments):
            self.sequence.add_sample(batch, adjustment, back=len(self.tokens) - index)
        return partial(self._verify, first)

    def _verify(self, first: int, outcome: Outcome, result: ModelRunnerOutput) -> None:
        """From the first wrong candidate on, later steps write over the keys and values."""
        pairs = enumerate(zip(self.tokens, outcome.tokens[first:], strict=False))
        right = next((at for at, (ours, sampled) in pairs if ours != sampled), len(self.tokens))
        result.drafted[self.sequence.id] = len(self.tokens)
        self.sequence.take_samples(
            range(first, first + right + 1), len(self.sequence.tokens), outcome, result
        )


class Proposer(Protocol):
    def propose(self, proposals: list[DraftProposal]) -> None:
        """Offer each some candidates, or none."""

    def forget(self, blocks: list[int]) -> None:
        """These blocks have lost what they held."""
