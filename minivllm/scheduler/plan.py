"""One step in the making: its budget of tokens, and who gets them."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from minivllm.scheduler.sequence import Sequence
from minivllm.wire.messages import Prefill, SchedulerOutput


@dataclass(frozen=True)
class Limits:
    batch_size: int
    batch_tokens: int
    max_samples: int  # rows that are sampled or scored; no fewer than `batch_size`
    steps_in_flight: int
    window: float  # seconds

    @property
    def max_num_seqs(self) -> int:
        """Sequences that may run at once. Each must be able to have a token in every step."""
        return min(self.batch_size, self.batch_tokens)


@dataclass
class Plan:
    step: SchedulerOutput
    limits: Limits
    parts: list[tuple[Sequence, int]] = field(default_factory=list)  # each with its token count
    tokens: int = 0
    samples: int = 0  # at most
    context: int = 0  # the sum of the sequences' lengths

    def fill(self, sequences: Iterable[Sequence]) -> None:
        """Decodes come first, and chunks of prompts get the rest."""
        prefilling, decodes = [], self.step.decodes
        for sequence in sequences:  # for every token, so what `_schedule` does is spelled out
            if sequence.scheduled < sequence.prefill_end:
                prefilling.append(sequence)
            elif len(sequence.tokens) + sequence.samples_in_flight < sequence.max_length:
                decodes.append(sequence.id)
                sequence.scheduled += 1
                sequence.steps_in_flight += 1
                sequence.samples_in_flight += 1
                self.parts.append((sequence, 1))
                self.context += sequence.scheduled
                self._send_blocks(sequence)
        self.tokens = self.samples = len(decodes)
        if prefilling:
            self._share(prefilling)

    def add_drafts(self, sequence: Sequence, count: int) -> None:
        """Let one of the decodes have this many candidates. It must have the blocks for them."""
        self.step.max_drafts[sequence.id] = count
        sequence.scheduled += count
        sequence.samples_in_flight += count
        self._send_blocks(sequence)
        self.tokens += count
        self.samples += count

    @property
    def prefill_tokens(self) -> int:
        return sum(chunk.length for chunk in self.step.prefills)

    def _share(self, prefilling: list[Sequence]) -> None:
        """The most urgent and then the shortest go first, but half is kept for the oldest."""
        oldest = prefilling[0]
        reserved = min(oldest.unscheduled, self._room(oldest, 0, 0) // 2)
        reserved_samples = reserved if oldest.request.prompt_logprobs else min(reserved, 1)
        for sequence in sorted(prefilling, key=lambda each: (each.priority, each.unscheduled)):
            if sequence is oldest:
                reserved = reserved_samples = 0
            if count := min(sequence.unscheduled, self._room(sequence, reserved, reserved_samples)):
                self.step.prefills.append(Prefill(sequence.id, sequence.scheduled, count))
                self._schedule(sequence, count)

    def _room(self, sequence: Sequence, reserved_tokens: int, reserved_samples: int) -> int:
        """How many tokens of this prefill the step could still take."""
        tokens = self.limits.batch_tokens - self.tokens - reserved_tokens
        samples = self.limits.max_samples - self.samples - reserved_samples
        return min(tokens, samples) if sequence.request.prompt_logprobs or not samples else tokens

    def _schedule(self, sequence: Sequence, count: int) -> None:
        sequence.scheduled += count
        sequence.steps_in_flight += 1
        if sequence.scheduled == sequence.known < sequence.max_length:
            sequence.samples_in_flight += 1
        self._send_blocks(sequence)
        self.parts.append((sequence, count))
        self.tokens += count
        self.samples += count if sequence.request.prompt_logprobs else 1
        self.context += sequence.scheduled

    def _send_blocks(self, sequence: Sequence) -> None:
        if sequence.blocks_sent < len(sequence.blocks):
            new = sequence.blocks[sequence.blocks_sent :]
            self.step.blocks.setdefault(sequence.id, []).extend(new)
            sequence.blocks_sent = len(sequence.blocks)
