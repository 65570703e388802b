"""Show a batch's progress, and count how its rows end."""

import sys
import time
from pathlib import Path

from tqdm import tqdm

from minivllm.batch.plan import Plan
from minivllm.batch.rows import Row
from minivllm.errors import RequestError
from minivllm.utils.logs import printable
from minivllm.utils.terminal import print_note

LINE_INTERVAL = 10.0  # seconds between lines of progress, where there is no terminal for a bar


class Tally:
    def __init__(self, plan: Plan) -> None:
        self.total = plan.total
        self.failed = 0
        self.cut = sum(result.cut for result in plan.kept)
        self._earlier = len(plan.kept) - self.cut

    def summary(self) -> str:
        earlier = f" ({self._earlier} from an earlier run)" if self._earlier else ""
        cut = f"; {self.cut} cut short: raise max_tokens and add --rerun-cut" if self.cut else ""
        done = self.total - self.failed - self.cut
        return f"{done} of {self.total} rows are done{earlier}; {self.failed} failed{cut}"


class Progress:
    """A progress bar on a terminal, and else an occasional line. Failed rows are always shown."""

    def __init__(self, source: Path, done: int, tally: Tally) -> None:
        self._source = source
        self._first = self._done = done
        self._tally = tally
        self._began = self._line_at = time.monotonic()
        # Rows end in bursts, so the whole run's average gives the best ETA.
        self._bar = tqdm(total=tally.total, initial=done, unit="row", smoothing=0, disable=None)

    def report(self, row: Row, error: RequestError | None, cut: bool) -> None:
        self._done += 1
        self._tally.cut += cut
        self._bar.update()
        if error:
            self._tally.failed += 1
            self._bar.write(printable(f"{self._source}, {row.place}: {error}"), sys.stderr)
        elif self._bar.disable and (now := time.monotonic()) >= self._line_at:
            self._line_at = now + LINE_INTERVAL
            total = self._tally.total
            left = (now - self._began) / (self._done - self._first) * (total - self._done)
            print_note(f"{self._done} of {total} rows, ETA {tqdm.format_interval(left)}")

    def close(self) -> None:
        self._bar.close()
