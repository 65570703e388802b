"""Decide which of a step's decodes get draft tokens, and how many."""

from collections import defaultdict
from dataclasses import dataclass, field

from minivllm.scheduler.batch import ScheduledBatch
from minivllm.scheduler.sequence import Acceptance, Sequence
from minivllm.scheduler.speculation.stats import SpecDecodeStats
from minivllm.wire.messages import DraftCost, ModelRunnerOutput

MAX_DRAFT_TOKENS = 7
ROW_COST = 0.04  # of a plain step's time, for each row among the cheap ones


@dataclass
class SpeculationPolicy:
    draft_cost: DraftCost
    min_acceptance: float
    spec_stats: SpecDecodeStats
    _kinds: dict[object, Acceptance] = field(default_factory=lambda: defaultdict(Acceptance))

    def choose_drafts(self, batch: ScheduledBatch) -> list[tuple[Sequence, int]]:
        """Share out the extra rows that would cost the step little. A full step has none."""
        decodes = len(batch.step.decodes)
        spare = min(self.draft_cost.cheap_rows, batch.limits.batch_tokens) - batch.num_tokens
        spare = min(spare, batch.limits.max_samples - batch.num_samples)
        if spare <= 0 or not decodes or self.spec_stats.wants_plain_step(decodes):
            return []
        eligible = [each for each, _ in batch.scheduled[:decodes] if self._may_draft(each)]
        drafts = []
        for index, sequence in enumerate(sorted(eligible, key=lambda s: s.acceptance.probability)):
            fair_share = spare // (len(eligible) - index)
            if most := min(fair_share, sequence.max_length - sequence.num_known):
                drafts.append((sequence, count := self._best_count(sequence, most)))
                spare -= count
        return drafts

    def record(self, batch: ScheduledBatch, output: ModelRunnerOutput) -> None:
        self.spec_stats.record(batch, output)
        # Where a draft token costs a share of a step, an acceptance rate below that is a loss.
        min_rate = self.min_acceptance and max(self.min_acceptance, min(0.95, self._token_cost))
        for sequence, _ in batch.scheduled if output.drafted else ():
            if sequence.id in output.drafted:
                for acceptance in (sequence.acceptance, self._acceptance_of_kind(sequence)):
                    acceptance.record(*output.draft_counts(sequence.id), min_rate)

    @property
    def _token_cost(self) -> float:
        return self.draft_cost.cost + ROW_COST

    def _may_draft(self, sequence: Sequence) -> bool:
        """A sequence whose drafts are accepted goes on, even if its kind of request is paused."""
        if sequence.num_known >= sequence.max_length:
            return False
        own = sequence.acceptance
        return own.proven or all([own.try_draft(), self._acceptance_of_kind(sequence).try_draft()])

    def _acceptance_of_kind(self, sequence: Sequence) -> Acceptance:
        sampling = sequence.request.sampling
        size_class = len(sequence.request.prompt).bit_length() // 2
        return self._kinds[sampling.guided, round(2 * min(2, sampling.temperature)), size_class]

    def _best_count(self, sequence: Sequence, most: int) -> int:
        def speedup(count: int) -> float:
            tokens = sum(sequence.acceptance.probability**at for at in range(count + 1))
            return tokens / (1 + count * self._token_cost)

        return max(range(1, min(most, MAX_DRAFT_TOKENS) + 1), key=speedup)
