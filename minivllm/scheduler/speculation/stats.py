"""Measure the speedup from speculation, against plain steps of the same batch size."""

from collections import Counter

from minivllm.scheduler.batch import ScheduledBatch
from minivllm.wire.messages import ModelRunnerOutput

PLAIN_EVERY = 64  # steps with draft tokens, before one is run without them to be timed
SMOOTHING = 0.3


class SpecDecodeStats:
    def __init__(self) -> None:
        self._plain_step_seconds: dict[int, float] = {}  # by the number of decodes
        self._since_plain: Counter[int] = Counter()
        self._drafted = self._verified = self._accepted = 0
        self._seconds = self._baseline_seconds = 0.0  # with speculation, and estimated without

    def wants_plain_step(self, decodes: int) -> bool:
        if self._since_plain[decodes] >= PLAIN_EVERY:
            self._since_plain[decodes] = 0
            return True
        return decodes not in self._plain_step_seconds

    def record(self, batch: ScheduledBatch, output: ModelRunnerOutput) -> None:
        for sequence_id, count in output.drafted.items():
            accepted, verified = output.draft_counts(sequence_id)
            self._drafted += count
            self._accepted += accepted
            self._verified += verified
        if batch.step.prefills:
            return
        decodes = len(batch.step.decodes)
        plain = self._plain_step_seconds.get(decodes, output.seconds)
        self._seconds += output.seconds + output.draft_seconds
        if output.drafted:
            self._since_plain[decodes] += 1
            self._baseline_seconds += plain * sum(map(len, output.tokens.values())) / decodes
        else:
            self._since_plain[decodes] = 0
            self._plain_step_seconds[decodes] = plain + SMOOTHING * (output.seconds - plain)
            self._baseline_seconds += output.seconds

    def figures(self) -> dict[str, float]:
        return {
            "acceptance_rate": self._accepted / max(1, self._verified),
            "speedup": self._baseline_seconds / self._seconds if self._seconds else 1.0,
            "drafted_tokens": self._drafted,
            "accepted_tokens": self._accepted,
        }
