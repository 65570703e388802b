"""Share out one step's budget of tokens among the running sequences."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from minivllm.scheduler.cache.interface import CacheManager
from minivllm.scheduler.sequence import Sequence
from minivllm.wire.messages import Prefill, SchedulerOutput


@dataclass(frozen=True)
class Limits:
    max_num_seqs: int  # at most `batch_tokens`: each must be able to have a token in every step
    batch_tokens: int
    max_samples: int  # rows whose logits a step can compute; no fewer than `max_num_seqs`
    steps_in_flight: int
    batch_window: float  # seconds


@dataclass
class ScheduledBatch:
    """A step's message to the worker, and what the scheduler keeps until its output returns."""

    step: SchedulerOutput
    limits: Limits
    cache: CacheManager
    scheduled: list[tuple[Sequence, int]] = field(default_factory=list)  # with their token counts
    num_tokens: int = 0
    num_samples: int = 0  # at most
    total_length: int = 0  # of the sequences

    @property
    def prefill_tokens(self) -> int:
        return sum(chunk.length for chunk in self.step.prefills)

    def fill(self, sequences: Iterable[Sequence]) -> None:
        """Schedule every decode, then give the rest of the budget to chunks of prompts."""
        prefilling = []
        for sequence in sequences:  # runs for every token, so it calls no method or property
            if sequence.num_scheduled < sequence.prefill_end:
                prefilling.append(sequence)
            elif len(sequence.tokens) + sequence.samples_in_flight < sequence.max_length:
                self.step.decodes.append(sequence.id)
                sequence.num_scheduled += 1
                sequence.steps_in_flight += 1
                sequence.samples_in_flight += 1
                self.scheduled.append((sequence, 1))
                self.total_length += sequence.num_scheduled
                if sequence.new_blocks or sequence.new_entries:
                    self._add_new_blocks(sequence)
        self.num_tokens = self.num_samples = len(self.step.decodes)
        if prefilling:
            self._add_prefills(prefilling)

    def add_drafts(self, sequence: Sequence, count: int) -> None:
        """Let a decode have `count` draft tokens, for which it must already have cache slots."""
        self.step.max_drafts[sequence.id] = count
        sequence.num_scheduled += count
        sequence.samples_in_flight += count
        self._add_new_blocks(sequence)
        self.num_tokens += count
        self.num_samples += count

    def _add_prefills(self, prefilling: list[Sequence]) -> None:
        """Go by priority and then shortest first, but reserve half the budget for the oldest."""
        oldest = prefilling[0]
        reserved = min(oldest.prefill_left, self._budget(oldest, 0, 0) // 2)
        reserved_samples = reserved if oldest.request.prompt_logprobs else min(reserved, 1)
        for sequence in sorted(prefilling, key=lambda each: (each.priority, each.prefill_left)):
            if sequence is oldest:
                reserved = reserved_samples = 0
            budget = self._budget(sequence, reserved, reserved_samples)
            if budget > 0 and (count := self._chunk_length(sequence, budget, sequence is oldest)):
                self._add_chunk(sequence, count)

    def _chunk_length(self, sequence: Sequence, budget: int, oldest: bool) -> int:
        """The oldest may pass the budget to finish tokens that must run together; others wait."""
        start = sequence.num_scheduled
        count = min(sequence.prefill_left, budget)
        if oldest:
            count = max(count, sequence.indivisible(start + count).stop - start)
        count = self.cache.chunk_length(sequence, count)
        cut = sequence.indivisible(start + count)
        return max(0, cut.start - start) if cut else count

    def _budget(self, sequence: Sequence, reserved_tokens: int, reserved_samples: int) -> int:
        """Return how many tokens of a sequence's prefill the step could still take."""
        tokens = self.limits.batch_tokens - self.num_tokens - reserved_tokens
        samples = self.limits.max_samples - self.num_samples - reserved_samples
        return min(tokens, samples) if sequence.request.prompt_logprobs or not samples else tokens

    def _add_chunk(self, sequence: Sequence, count: int) -> None:
        self.step.prefills.append(Prefill(sequence.id, sequence.num_scheduled, count))
        sequence.num_scheduled += count
        self.cache.allocate_slots(sequence, sequence.num_scheduled)
        sequence.steps_in_flight += 1
        if sequence.num_scheduled == sequence.num_known < sequence.max_length:
            sequence.samples_in_flight += 1
        self._add_new_blocks(sequence)
        self.scheduled.append((sequence, count))
        self.num_tokens += count
        self.num_samples += count if sequence.request.prompt_logprobs else 1
        self.total_length += sequence.num_scheduled

    def _add_new_blocks(self, sequence: Sequence) -> None:
        if sequence.new_blocks:
            self.step.blocks.setdefault(sequence.id, []).extend(sequence.new_blocks)
            sequence.new_blocks.clear()
        if sequence.new_entries:
            self.step.entries.setdefault(sequence.id, []).extend(sequence.new_entries)
            sequence.new_entries.clear()
