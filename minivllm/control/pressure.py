"""How far a worker's batches are shrunk for want of memory."""

import math

MAX_LEVEL = 3  # each level halves the batch
CHANGE_INTERVAL = 1.0  # seconds between changes of level
RECOVER_AFTER = 3.0  # seconds without a shortage before the level begins to fall


class MemoryPressure:
    def __init__(self) -> None:
        self.level = 0
        self.shortage_at = self._updated_at = -math.inf

    def update(self, now: float) -> bool:
        """Return True if it is time to act on `level`, which may have changed."""
        if now - self._updated_at < CHANGE_INTERVAL:
            return False
        if self.shortage_at > self._updated_at:
            self.level = min(self.level + 1, MAX_LEVEL)
        elif self.level and now - self.shortage_at >= RECOVER_AFTER:
            self.level -= 1
        else:
            return False
        self._updated_at = now
        return True
