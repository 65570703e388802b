"""Measure what speculation gains, against plain steps of the same batch size."""

from collections import Counter

from minivllm.scheduler.plan import Plan
from minivllm.wire.messages import ModelRunnerOutput

PLAIN_EVERY = 64  # steps that guess, before one is run plain to be timed
SMOOTHING = 0.3


class SpecDecodeStats:
    def __init__(self) -> None:
        self._plain: dict[int, float] = {}  # seconds of a step, by its number of decodes
        self._since_plain: Counter[int] = Counter()
        self._drafted = self._judged = self._accepted = 0
        self._spent = self._would_spend = 0.0

    def wants_plain_step(self, decodes: int) -> bool:
        if self._since_plain[decodes] >= PLAIN_EVERY:
            self._since_plain[decodes] = 0
            return True
        return decodes not in self._plain

    def note(self, plan: Plan, result: ModelRunnerOutput) -> None:
        for job, count in result.drafted.items():
            accepted, judged = result.verdict(job)
            self._drafted += count
            self._accepted, self._judged = self._accepted + accepted, self._judged + judged
        if plan.step.prefills:
            return
        decodes = len(plan.step.decodes)
        plain = self._plain.get(decodes, result.seconds)
        self._spent += result.seconds + result.draft_seconds
        if result.drafted:
            self._since_plain[decodes] += 1
            self._would_spend += plain * sum(map(len, result.tokens.values())) / decodes
        else:
            self._since_plain[decodes] = 0
            self._plain[decodes] = plain + SMOOTHING * (result.seconds - plain)
            self._would_spend += result.seconds

    def figures(self) -> dict[str, float]:
        return {
            "acceptance_rate": self._accepted / max(1, self._judged),
            "speedup": self._would_spend / self._spent if self._spent else 1.0,
            "drafted_tokens": self._drafted,
            "accepted_tokens": self._accepted,
        }
