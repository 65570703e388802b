"""How often the draft tokens of a sequence, or of a kind of request, were accepted of late."""

from dataclasses import dataclass

DECAY = 0.9  # for each step with draft tokens
MIN_VERIFIED = 4  # draft tokens, before a pause can begin
FIRST_PAUSE, LONGEST_PAUSE = 16, 128  # decodes


@dataclass(slots=True)
class Acceptance:
    accepted: float = 0
    verified: float = 0
    proven: bool = False  # enough draft tokens were verified, and enough of those accepted
    _pause: int = 0
    _pause_left: int = 0

    @property
    def probability(self) -> float:
        """Estimate the chance that the next draft token is accepted, from a prior of 0.8."""
        return (self.accepted + 1.6) / (self.verified + 2)

    def try_draft(self) -> bool:
        """Return whether to draft now. During a pause, each call counts one decode off it."""
        paused = self._pause_left > 0
        self._pause_left -= paused
        return not paused

    def record(self, accepted: int, verified: int, min_rate: float) -> None:
        self.accepted = DECAY * self.accepted + accepted
        self.verified = DECAY * self.verified + verified
        if self.verified < MIN_VERIFIED:
            return
        self.proven = self.accepted >= min_rate * self.verified
        if self.proven:
            self._pause_left = self._pause = 0
        else:  # the probe after the pause starts afresh
            self._pause_left = self._pause = min(LONGEST_PAUSE, max(FIRST_PAUSE, 2 * self._pause))
            self.accepted = self.verified = 0
