"""One step in the making: its budget of tokens, and who gets them."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from minivllm.scheduler.sequence import Sequence
from minivllm.wire.messages import Prefill, Step


@dataclass(frozen=True)
class Limits:
    batch_size: int
    batch_tokens: int
    batch_draws: int  # rows that are sampled or scored; no fewer than `batch_size`
    steps_in_flight: int
    window: float  # seconds

    @property
    def seats(self) -> int:
        """Sequences that may run at once. Each must be able to have a token in every step."""
        return min(self.batch_size, self.batch_tokens)


@dataclass
class Plan:
    step: Step
    limits: Limits
    parts: list[tuple[Sequence, int]] = field(default_factory=list)  # each with its token count
    tokens: int = 0
    draws: int = 0  # at most
    context: int = 0  # the sum of the sequences' lengths

    def fill(self, sequences: Iterable[Sequence]) -> None:
        """Decodes come first, and chunks of prompts get the rest."""
        prefilling, decodes = [], self.step.decodes
        for sequence in sequences:  # for every token, so what `_schedule` does is spelled out
            if sequence.scheduled < sequence.prefill_end:
                prefilling.append(sequence)
            elif len(sequence.tokens) + sequence.draws_in_flight < sequence.max_length:
                decodes.append(sequence.id)
                sequence.scheduled += 1
                sequence.steps_in_flight += 1
                sequence.draws_in_flight += 1
                self.parts.append((sequence, 1))
                self.context += sequence.scheduled
                self._send_blocks(sequence)
        self.tokens = self.draws = len(decodes)
        if prefilling:
            self._share(prefilling)

    def add_guess(self, sequence: Sequence, count: int) -> None:
        """Let one of the decodes have this many candidates. It must have the blocks for them."""
        self.step.guesses[sequence.id] = count
        sequence.scheduled += count
        sequence.draws_in_flight += count
        self._send_blocks(sequence)
        self.tokens += count
        self.draws += count

    @property
    def prefill_tokens(self) -> int:
        return sum(chunk.length for chunk in self.step.prefills)

    def _share(self, prefilling: list[Sequence]) -> None:
        """The most urgent and then the shortest go first, but half is kept for the oldest."""
        oldest = prefilling[0]
        kept = min(oldest.unscheduled, self._room(oldest, 0, 0) // 2)
        kept_draws = kept if oldest.job.scores_prompt else min(kept, 1)
        for sequence in sorted(prefilling, key=lambda each: (each.priority, each.unscheduled)):
            if sequence is oldest:
                kept = kept_draws = 0
            if count := min(sequence.unscheduled, self._room(sequence, kept, kept_draws)):
                self.step.prefills.append(Prefill(sequence.id, sequence.scheduled, count))
                self._schedule(sequence, count)

    def _room(self, sequence: Sequence, kept_tokens: int, kept_draws: int) -> int:
        """How many tokens of this prefill the step could still take."""
        tokens = self.limits.batch_tokens - self.tokens - kept_tokens
        draws = self.limits.batch_draws - self.draws - kept_draws
        return min(tokens, draws) if sequence.job.scores_prompt or not draws else tokens

    def _schedule(self, sequence: Sequence, count: int) -> None:
        sequence.scheduled += count
        sequence.steps_in_flight += 1
        if sequence.scheduled == sequence.known < sequence.max_length:
            sequence.draws_in_flight += 1
        self._send_blocks(sequence)
        self.parts.append((sequence, count))
        self.tokens += count
        self.draws += count if sequence.job.scores_prompt else 1
        self.context += sequence.scheduled

    def _send_blocks(self, sequence: Sequence) -> None:
        if sequence.blocks_sent < len(sequence.blocks):
            new = sequence.blocks[sequence.blocks_sent :]
            self.step.blocks.setdefault(sequence.id, []).extend(new)
            sequence.blocks_sent = len(sequence.blocks)
