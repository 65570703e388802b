"""Rates and sizes for each edge and type."""

from collections import defaultdict
from dataclasses import dataclass

from minivllm.tap.tapped import Tapped, View
from minivllm.utils.tables import print_table

HEADINGS = ("from", "to", "type", "count", "per s", "mean B", "max B", "kB/s")


@dataclass
class Traffic:
    count: int = 0
    size: int = 0
    largest: int = 0


class Summary(View):
    def __init__(self) -> None:
        self._edges: defaultdict[tuple[str, str, str], Traffic] = defaultdict(Traffic)
        self._first = self._last = 0.0

    def see(self, tapped: Tapped) -> None:
        traffic = self._edges[tapped.sender, tapped.receiver, tapped.type]
        traffic.count += 1
        traffic.size += len(tapped.frame)
        traffic.largest = max(traffic.largest, len(tapped.frame))
        self._first = self._first or tapped.time
        self._last = tapped.time

    def close(self) -> None:
        seconds = self._last - self._first

        def rate(amount: float) -> str:
            return f"{amount / seconds:.1f}" if seconds > 0 else "-"

        rows = [
            (*edge, t.count, rate(t.count), t.size // t.count, t.largest, rate(t.size / 1000))
            for edge, t in sorted(self._edges.items())
        ]
        print_table(HEADINGS, rows, names=3)
        print(f"{sum(t.count for t in self._edges.values())} messages in {seconds:.1f} s")
