"""`minivllm batch IN OUT`"""

import contextlib
import sys
import time
from pathlib import Path
from typing import Any

from tqdm import tqdm

from minivllm.batch.job import Job
from minivllm.batch.journal import Journal
from minivllm.batch.rows import read_rows
from minivllm.cli.sampling import take_sampling
from minivllm.cli.startup import start_up
from minivllm.errors import MinivllmError, RequestError
from minivllm.settings import NamedSettings
from minivllm.utils.logs import printable

LINE_INTERVAL = 10.0  # seconds between lines of progress, where there is no terminal for a bar


class Progress:
    def __init__(self, source: Path, done: int, total: int) -> None:
        self.failures, self._source = 0, source
        self._first, self._done, self._total = done, done, total
        self._began, self._line_at = time.monotonic(), 0.0
        # Rows end in bursts, so the whole run's average gives the best ETA.
        self._bar = tqdm(total=total, initial=done, unit="row", smoothing=0, disable=None)

    def report(self, line: int, error: RequestError | None) -> None:
        self._done += 1
        if error:
            self.failures += 1
            self._bar.write(printable(f"{self._source}, line {line}: {error}"), sys.stderr)
        self._bar.update()
        if self._bar.disable and not error and (now := time.monotonic()) >= self._line_at:
            self._line_at = now + LINE_INTERVAL
            left = (now - self._began) / (self._done - self._first) * (self._total - self._done)
            print(
                f"{self._done} of {self._total} rows, ETA {tqdm.format_interval(left)}",
                file=sys.stderr,
            )

    def close(self) -> None:
        self._bar.close()


def run(options: dict[str, Any]) -> int:
    source, target = Path(options.pop("input")), Path(options.pop("output"))
    defaults = take_sampling(options)
    settings = start_up(NamedSettings, options)
    next(read_rows(source), None)  # an input that cannot be read leaves no output behind
    if target.exists() and target.samefile(source):
        raise MinivllmError("the input and the output must be different files")
    try:
        with contextlib.closing(Journal(target)) as journal:
            job = Job(source, journal, settings, defaults)
            journal.resume()
            done = len(journal.done)
            failures = _work(job, settings, source, done) if done < job.total else 0
    except OSError as error:
        raise MinivllmError(f"cannot write {target}: {error.strerror}") from None
    earlier = f" ({done} from an earlier run)" if done else ""
    print(
        f"{job.total - failures} of {job.total} rows are done{earlier}; {failures} failed",
        file=sys.stderr,
    )
    return int(failures > 0)


def _work(job: Job, settings: NamedSettings, source: Path, done: int) -> int:
    from minivllm.local_ring import LocalRing  # after the checks, since torch is slow to import

    ring = LocalRing(settings)
    with contextlib.closing(Progress(source, done, job.total)) as progress:
        job.run(ring, progress.report)
    return progress.failures
