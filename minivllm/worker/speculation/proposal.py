"""One sequence's draft tokens for one step, and what proposes them."""

from collections.abc import Collection
from functools import cached_property, partial
from typing import Protocol

from minivllm.errors import RequestError
from minivllm.kernels.batch import Batch, LogitsAdjustment
from minivllm.kernels.interface import Outcome
from minivllm.wire.messages import ModelRunnerOutput, SchedulerOutput
from minivllm.worker.sequence_state import Collector, SequenceState


class DraftProposal:
    def __init__(self, sequence: SequenceState, limit: int, end_tokens: Collection[int]) -> None:
        self.sequence = sequence
        self.limit = limit  # of draft tokens
        self.tokens: list[int] = []
        self._end_tokens = end_tokens
        self._processor = sequence.processor

    @cached_property
    def adjustments(self) -> list[LogitsAdjustment | None]:
        """One before each draft token, and one after the last. A proposal with none needs none."""
        return [self.sequence.adjustment()]

    def append(self, token: int) -> bool:
        """Add a draft token, unless nothing could follow it. Return whether to propose another."""
        adjustment = self.adjustments[-1]
        if token in self._end_tokens or (adjustment and not adjustment.allows(token)):
            return False
        if self._processor and self.sequence.needs_tokens:
            self._processor = self._processor if self.tokens else self._processor.copy()
            try:
                self._processor.append([token])
            except RequestError:  # if it is the right token, the sequence will meet this itself
                return False
            adjustment = self._processor.adjustment()
        self.tokens.append(token)
        self.adjustments.append(adjustment)
        return len(self.tokens) < self.limit

    def add_to(self, batch: Batch) -> Collector:
        known = self.sequence.tokens
        first_sample = batch.sample_count
        batch.add_prefill([known[-1], *self.tokens], len(known) - 1, self.sequence.tables.by_pool)
        self.sequence.mark_reply_rows(batch)
        for index, adjustment in enumerate(self.adjustments):
            self.sequence.add_sample(batch, adjustment, back=len(self.tokens) - index)
        return partial(self._verify, first_sample)

    def _verify(self, first_sample: int, outcome: Outcome, output: ModelRunnerOutput) -> None:
        """Keep the samples up to the first rejection. Later steps overwrite the rejected KV."""
        pairs = enumerate(zip(self.tokens, outcome.tokens[first_sample:], strict=False))
        accepted = next((at for at, (ours, sampled) in pairs if ours != sampled), len(self.tokens))
        output.drafted[self.sequence.id] = len(self.tokens)
        samples = range(first_sample, first_sample + accepted + 1)
        self.sequence.take_samples(samples, len(self.sequence.tokens), outcome, output)


class Proposer(Protocol):
    def propose(self, proposals: list[DraftProposal], step: SchedulerOutput) -> None:
        """Append draft tokens, perhaps none, to each proposal."""

    def forget(self, blocks: list[int]) -> None:
        """Note that these blocks of cache group 0 have lost their contents."""
