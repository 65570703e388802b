"""Decide which of a step's decodes get draft tokens, and how many."""

from collections import defaultdict
from dataclasses import dataclass

from minivllm.scheduler.batch import ScheduledBatch
from minivllm.scheduler.sequence import Acceptance, Sequence
from minivllm.scheduler.speculation.costs import StepCosts
from minivllm.scheduler.speculation.stats import SpecDecodeStats
from minivllm.wire.messages import DraftCost, ModelRunnerOutput

MAX_DRAFT_TOKENS = 7

Drafts = list[tuple[Sequence, int]]


@dataclass
class SpeculationPolicy:
    draft_cost: DraftCost
    min_acceptance: float
    spec_stats: SpecDecodeStats

    def __post_init__(self) -> None:
        self._costs = StepCosts(self.draft_cost)
        self._kinds: dict[object, Acceptance] = defaultdict(Acceptance)

    def choose_drafts(self, batch: ScheduledBatch) -> Drafts:
        """Share out the extra rows that would cost the step little. A full step has none."""
        decodes = len(batch.step.decodes)
        spare = min(self.draft_cost.cheap_rows, batch.limits.batch_tokens) - batch.num_tokens
        spare = min(spare, batch.limits.max_samples - batch.num_samples)
        if spare <= 0 or not decodes or self._costs.wants_plain_step(batch):
            return []
        sequences = [each for each, _ in batch.scheduled[:decodes]]
        costs = self._costs.table(decodes).costs
        if not self.draft_cost.selective:
            return self._choose_lengths(sequences, spare, costs)
        batch.step.draft_costs = costs.copy()
        batch.step.min_acceptance = self.min_acceptance
        return _offer_room(sequences, spare)

    def record(self, batch: ScheduledBatch, output: ModelRunnerOutput) -> None:
        if not batch.step.prefills:
            self.spec_stats.time(output, self._costs.record(batch, output))
        if not output.drafted:
            return
        self.spec_stats.count(output)
        min_rate = self.min_acceptance and max(self.min_acceptance, self._break_even(batch, output))
        for sequence, _ in batch.scheduled:
            if sequence.id in output.drafted:
                for acceptance in (sequence.acceptance, self._acceptance_of_kind(sequence)):
                    acceptance.record(*output.draft_counts(sequence.id), min_rate)

    def _break_even(self, batch: ScheduledBatch, output: ModelRunnerOutput) -> float:
        """Return the acceptance rate below which draft tokens like this step's are a loss."""
        decodes = len(batch.step.decodes)
        count = sum(output.drafted.values())
        return min(0.95, (self._costs.table(decodes).costs[count] - 1) * decodes / count)

    def _choose_lengths(self, sequences: list[Sequence], spare: int, costs: list[float]) -> Drafts:
        eligible = sorted(filter(self._may_draft, sequences), key=_probability)
        drafts = []
        for index, sequence in enumerate(eligible):
            fair_share = spare // (len(eligible) - index)
            if most := min(fair_share, sequence.max_length - sequence.num_known, MAX_DRAFT_TOKENS):
                count = _best_count(sequence, most, costs, len(eligible), len(sequences))
                drafts.append((sequence, count))
                spare -= count
        return drafts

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


def _offer_room(sequences: list[Sequence], spare: int) -> Drafts:
    """Share the rows evenly, for a proposer that takes only those that are worth their cost."""
    drafts = []
    for index, sequence in enumerate(sequences):
        left = sequence.max_length - sequence.num_known
        # Room for a reply's last token would keep the next step from being sent ahead.
        left -= not sequence.acceptance.proven
        if (count := min(spare // (len(sequences) - index), left, MAX_DRAFT_TOKENS)) > 0:
            drafts.append((sequence, count))
            spare -= count
    return drafts


def _probability(sequence: Sequence) -> float:
    return sequence.acceptance.probability


def _best_count(sequence: Sequence, most: int, costs: list[float], peers: int, decodes: int) -> int:
    """Return the count that gives the most tokens a second, if all `peers` that draft do alike."""
    probability = _probability(sequence)

    def speed(count: int) -> float:
        gain = sum(probability**at for at in range(1, count + 1))
        return (decodes + peers * gain) / costs[min(peers * count, len(costs) - 1)]

    return max(range(1, most + 1), key=speed)
