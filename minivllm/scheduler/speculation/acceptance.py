"""How often the guesses for a request, or for a kind of request, have been right of late."""

from dataclasses import dataclass

DECAY = 0.9  # for each step that guesses
EVIDENCE = 4  # candidates judged before a pause can begin
FIRST_PAUSE, LONGEST_PAUSE = 16, 128  # decodes


@dataclass(slots=True)
class Acceptance:
    accepted: float = 0
    judged: float = 0
    proven: bool = False  # there is evidence, and it is good
    _wait: int = 0
    _pause: int = 0

    @property
    def chance(self) -> float:
        """That the next candidate is right. With no evidence it is hopeful."""
        return (self.accepted + 1.6) / (self.judged + 2)

    def ask(self) -> bool:
        """Whether to guess now. Each refusal brings the next probe nearer."""
        waiting, self._wait = self._wait > 0, max(0, self._wait - 1)
        return not waiting

    def note(self, accepted: int, judged: int, floor: float) -> None:
        self.accepted = DECAY * self.accepted + accepted
        self.judged = DECAY * self.judged + judged
        if self.judged < EVIDENCE:
            return
        self.proven = self.accepted >= floor * self.judged
        if self.proven:
            self._wait = self._pause = 0
        else:  # the probe after the pause starts afresh
            self._wait = self._pause = min(LONGEST_PAUSE, max(FIRST_PAUSE, 2 * self._pause))
            self.accepted = self.judged = 0
