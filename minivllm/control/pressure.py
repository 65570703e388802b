"""How far a worker's batches are shrunk for want of memory."""

import math

MAX_LEVEL = 3  # each level halves the batch
PACE = 1.0  # seconds between changes of level
CALM = 3.0  # seconds without a shortage before it begins to recover


class Pressure:
    def __init__(self) -> None:
        self.level = 0
        self._short_at = self._acted_at = -math.inf

    def note_shortage(self, now: float) -> None:
        self._short_at = now

    def update(self, now: float) -> bool:
        """True if it is time to act on `level`, which may have changed."""
        if now - self._acted_at < PACE:
            return False
        if self._short_at > self._acted_at:
            self.level = min(self.level + 1, MAX_LEVEL)
        elif self.level and now - self._short_at >= CALM:
            self.level -= 1
        else:
            return False
        self._acted_at = now
        return True
