"""Rates and sizes for each edge and type."""

from collections import Counter, defaultdict

from minivllm.tap.listener import Tapped, View
from minivllm.utils.terminal import print_table

HEADINGS = ("from", "to", "type", "count", "per s", "mean B", "max B", "kB/s")


class Summary(View):
    def __init__(self) -> None:
        self._sizes = defaultdict[tuple[str, str, str], Counter[int]](Counter)  # by edge and type
        self._first = self._last = 0.0

    def see(self, tapped: Tapped) -> None:
        self._sizes[tapped.sender, tapped.receiver, tapped.type][len(tapped.frame)] += 1
        self._first = self._first or tapped.time
        self._last = tapped.time

    def close(self) -> None:
        seconds = self._last - self._first

        def rate(amount: float) -> str:
            return f"{amount / seconds:.1f}" if seconds > 0 else "-"

        rows = []
        for edge, sizes in sorted(self._sizes.items()):
            count = sizes.total()
            size = sum(sizes.elements())
            rows.append((*edge, count, rate(count), size // count, max(sizes), rate(size / 1000)))
        print_table(HEADINGS, rows, names=3)
        print(f"{sum(sizes.total() for sizes in self._sizes.values())} messages in {seconds:.1f} s")
