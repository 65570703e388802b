"""Decide whether reading blocks beats computing them, by what each has cost of late."""

from dataclasses import dataclass, field

DECAY = 0.7  # of a cost's sums, for each measurement
DOUBT = 0.7  # of the cost of reading, each time that it loses


@dataclass
class Cost:
    amount: float = 0
    seconds: float = 0

    def record(self, amount: int, seconds: float) -> None:
        self.amount = DECAY * self.amount + amount
        self.seconds = DECAY * self.seconds + seconds


@dataclass
class Costs:
    reading: Cost = field(default_factory=Cost)  # in bytes
    computing: Cost = field(default_factory=Cost)  # in tokens

    def choose_reading(self, size: int, tokens: int) -> bool:
        """Reading wins until both are measured. After enough losses it is tried again."""
        reading, computing = self.reading, self.computing
        if size * reading.seconds * computing.amount <= tokens * computing.seconds * reading.amount:
            return True
        reading.seconds *= DOUBT
        return False
