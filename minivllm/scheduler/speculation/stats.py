"""Count draft tokens, and the time that they saved."""

from minivllm.wire.messages import ModelRunnerOutput


class SpecDecodeStats:
    def __init__(self) -> None:
        self._drafted = self._verified = self._accepted = 0
        self._seconds = self._baseline_seconds = 0.0  # with speculation, and estimated without

    def count(self, output: ModelRunnerOutput) -> None:
        for sequence_id, count in output.drafted.items():
            accepted, verified = output.draft_counts(sequence_id)
            self._drafted += count
            self._accepted += accepted
            self._verified += verified

    def time(self, output: ModelRunnerOutput, plain_seconds: float) -> None:
        """Add a step of decodes alone, which would have taken `plain_seconds` with no drafts."""
        self._seconds += output.seconds + output.draft_seconds
        tokens = output.tokens
        steps_worth = sum(map(len, tokens.values())) / len(tokens) if output.drafted else 1
        self._baseline_seconds += plain_seconds * steps_worth

    def figures(self) -> dict[str, float]:
        return {
            "acceptance_rate": self._accepted / max(1, self._verified),
            "speedup": self._baseline_seconds / self._seconds if self._seconds else 1.0,
            "drafted_tokens": self._drafted,
            "accepted_tokens": self._accepted,
        }
