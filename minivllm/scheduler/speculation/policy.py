"""Decide which decodes of a step may guess, and how far."""

from collections import defaultdict
from dataclasses import dataclass

from minivllm.scheduler.plan import Plan
from minivllm.scheduler.sequence import Sequence
from minivllm.scheduler.speculation.acceptance import Acceptance
from minivllm.scheduler.speculation.stats import SpecDecodeStats
from minivllm.wire.messages import DraftCost, ModelRunnerOutput

MAX_DRAFT_TOKENS = 7
ROW_COST = 0.04  # of a plain step's time, for each row among the cheap ones


@dataclass
class Speculation:
    """One worker's."""

    terms: DraftCost
    min_acceptance: float
    spec_stats: SpecDecodeStats

    def __post_init__(self) -> None:
        self._kinds: defaultdict[object, Acceptance] = defaultdict(Acceptance)

    def offers(self, plan: Plan) -> list[tuple[Sequence, int]]:
        """Share out the rows that the step can have for little. A full one has none."""
        limits, decodes = plan.limits, len(plan.step.decodes)
        spare = min(self.terms.cheap_rows, limits.batch_tokens) - plan.tokens
        spare = min(spare, limits.max_samples - plan.samples)
        if spare <= 0 or not decodes or self.spec_stats.wants_plain_step(decodes):
            return []
        willing = [s for s, _ in plan.parts[:decodes] if s.known < s.max_length and self._may(s)]
        offers = []
        for place, sequence in enumerate(sorted(willing, key=lambda s: s.acceptance.chance)):
            most = min(spare // (len(willing) - place), sequence.max_length - sequence.known)
            if most:
                offers.append((sequence, count := self._best_count(sequence, most)))
                spare -= count
        return offers

    def note(self, plan: Plan, result: ModelRunnerOutput) -> None:
        self.spec_stats.note(plan, result)
        # Where a guess costs a share of a step, fewer right ones than that share are a loss.
        floor = self.min_acceptance and max(self.min_acceptance, min(0.95, self._cost))
        for sequence, _ in plan.parts if result.drafted else ():
            if sequence.id in result.drafted:
                for record in (sequence.acceptance, self._kind(sequence)):
                    record.note(*result.verdict(sequence.id), floor)

    @property
    def _cost(self) -> float:
        return self.terms.cost + ROW_COST

    def _may(self, sequence: Sequence) -> bool:
        """One that is doing well goes on, whatever those like it do."""
        own = sequence.acceptance
        return own.proven or all([own.ask(), self._kind(sequence).ask()])

    def _kind(self, sequence: Sequence) -> Acceptance:
        how, size = sequence.request.sampling, len(sequence.request.prompt).bit_length() // 2
        return self._kinds[how.guided, round(2 * min(2, how.temperature)), size]

    def _best_count(self, sequence: Sequence, most: int) -> int:
        def speedup(count: int) -> float:
            tokens = sum(sequence.acceptance.chance**at for at in range(count + 1))
            return tokens / (1 + count * self._cost)

        return max(range(1, min(most, MAX_DRAFT_TOKENS) + 1), key=speedup)
