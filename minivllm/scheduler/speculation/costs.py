"""Learn from step times what draft tokens cost, as a multiple of a plain step.

A row is nearly free while a step waits for memory, and is not once it waits for arithmetic. Where
that changes depends on the CPU, the weights' width and the kernels' tiles, so it is measured.
"""

from collections import Counter, defaultdict, deque
from statistics import median_low

from minivllm.scheduler.batch import ScheduledBatch
from minivllm.wire.messages import DraftCost, ModelRunnerOutput

PLAIN_EVERY = 64  # steps with draft tokens, before one is run without them to be timed
WINDOW = 5  # timings in each median
FORGET_EVERY = 512  # steps
CHEAP_ROWS_COST = 0.3  # of a plain step, for all of a backend's cheap rows, until it is measured


class CostTable:
    """The cost of a step by its number of draft tokens, for one number of decodes."""

    def __init__(self, size: int, token_cost: float) -> None:
        self._priors = [1 + count * token_cost for count in range(size)]
        self._timings = [deque([prior], WINDOW) for prior in self._priors]
        self.costs = list(self._priors)

    def record(self, count: int, cost: float) -> None:
        self._timings[count].append(max(1.0, cost))
        self.costs[count] = median_low(self._timings[count])

    def forget(self) -> None:
        """Drift back to the priors, so that a count that was timed at a bad moment is retried."""
        for count, prior in enumerate(self._priors):
            self.record(count, prior)


class StepCosts:
    def __init__(self, draft_cost: DraftCost) -> None:
        self._draft_cost = draft_cost
        self._tables: dict[int, CostTable] = {}  # by the number of decodes
        self._plain: dict[tuple[int, int], deque[float]] = defaultdict(lambda: deque(maxlen=WINDOW))
        self._since_plain: Counter[tuple[int, int]] = Counter()
        self._steps = 0

    def table(self, decodes: int) -> CostTable:
        if decodes not in self._tables:
            rows = self._draft_cost.cheap_rows
            # One pass of a draft model serves every decode.
            token_cost = CHEAP_ROWS_COST / rows + self._draft_cost.cost / decodes
            self._tables[decodes] = CostTable(rows - decodes + 1, token_cost)
        return self._tables[decodes]

    def wants_plain_step(self, batch: ScheduledBatch) -> bool:
        shape = _shape(batch)
        if self._since_plain.get(shape, 0) >= PLAIN_EVERY:
            self._since_plain[shape] = 0
            return True
        return shape not in self._plain

    def record(self, batch: ScheduledBatch, output: ModelRunnerOutput) -> float:
        """Time a step of decodes alone. Return the seconds that it would take with no drafts."""
        decodes = len(batch.step.decodes)
        if decodes >= self._draft_cost.cheap_rows:
            return output.seconds
        self._steps += 1
        if self._steps % FORGET_EVERY == 0:
            self.table(decodes).forget()
        shape = _shape(batch)
        if not output.drafted:
            self._since_plain[shape] = 0
            self._plain[shape].append(output.seconds)
            return output.seconds
        self._since_plain[shape] += 1
        if plain := median_low(self._plain[shape]):
            cost = (output.seconds + output.draft_seconds) / plain
            self.table(decodes).record(sum(output.drafted.values()), cost)
        return plain


def _shape(batch: ScheduledBatch) -> tuple[int, int]:
    """Steps are compared only with those that attend to about as many tokens."""
    return len(batch.step.decodes), (batch.total_length >> 8).bit_length()
