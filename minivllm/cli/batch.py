"""`minivllm batch IN OUT`: answer a file of requests, with no server."""

import contextlib
import sys
import time
from pathlib import Path
from typing import Any

from tqdm import tqdm

from minivllm.batch.journal import Journal
from minivllm.batch.rows import read_rows
from minivllm.batch.runner import BatchRunner
from minivllm.cli.parser import take_sampling
from minivllm.errors import MinivllmError, RequestError
from minivllm.settings import NamedSettings, configure_process
from minivllm.utils.logs import printable
from minivllm.utils.terminal import print_note

LINE_INTERVAL = 10.0  # seconds between lines of progress, where there is no terminal for a bar


class Progress:
    """A progress bar on a terminal, and else an occasional line. Failed rows are always shown."""

    def __init__(self, source: Path, done: int, total: int) -> None:
        self.failures = 0
        self._source = source
        self._first = self._done = done
        self._total = total
        self._began = self._line_at = time.monotonic()
        # Rows end in bursts, so the whole run's average gives the best ETA.
        self._bar = tqdm(total=total, initial=done, unit="row", smoothing=0, disable=None)

    def report(self, line: int, error: RequestError | None) -> None:
        self._done += 1
        self._bar.update()
        if error:
            self.failures += 1
            self._bar.write(printable(f"{self._source}, line {line}: {error}"), sys.stderr)
        elif self._bar.disable and (now := time.monotonic()) >= self._line_at:
            self._line_at = now + LINE_INTERVAL
            left = (now - self._began) / (self._done - self._first) * (self._total - self._done)
            print_note(f"{self._done} of {self._total} rows, ETA {tqdm.format_interval(left)}")

    def close(self) -> None:
        self._bar.close()


def run(options: dict[str, Any]) -> int:
    source, target = Path(options.pop("input")), Path(options.pop("output"))
    defaults = take_sampling(options)
    settings = configure_process(NamedSettings, options)
    next(read_rows(source), None)  # an input that cannot be read leaves no output behind
    if target.exists() and target.samefile(source):
        raise MinivllmError("the input and the output must be different files")
    try:
        with contextlib.closing(Journal(target)) as journal:
            runner = BatchRunner(source, journal, settings, defaults)
            journal.resume()
            done = len(journal.done)
            failed = _run_rows(runner, settings, source, done) if done < runner.total else 0
    except OSError as error:
        raise MinivllmError(f"cannot write {target}: {error.strerror}") from None
    earlier = f" ({done} from an earlier run)" if done else ""
    print_note(f"{runner.total - failed} of {runner.total} rows are done{earlier}; {failed} failed")
    return int(failed > 0)


def _run_rows(runner: BatchRunner, settings: NamedSettings, source: Path, done: int) -> int:
    from minivllm.local_ring import LocalRing  # after the checks, since torch is slow to import

    ring = LocalRing(settings)
    with contextlib.closing(Progress(source, done, runner.total)) as progress:
        runner.run(ring, progress.report)
    return progress.failures
