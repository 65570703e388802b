"""What all downloads share: retries, and progress that shows in a log as well as a terminal."""

import contextlib
import sys
import time
from collections.abc import Callable, Mapping
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

import tenacity
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]
from tqdm import tqdm

from minivllm.errors import ModelError
from minivllm.utils.logs import log, printable

PAUSES = (0.5, 2.0, 5.0)  # seconds before each retry
LONGEST_PAUSE = 310  # seconds that a server may ask for; the hub's limits last five minutes
PEEK_TIMEOUT = 5  # seconds
Result = TypeVar("Result")


class TransientError(Exception):
    """A failure that another attempt may not have."""

    def __init__(self, cause: object, headers: Mapping[str, str] | None = None) -> None:
        """`headers` are the reply's, which may say how long to wait."""
        super().__init__(cause)
        self.wait = _asked_wait(headers or {})


def _asked_wait(headers: Mapping[str, str]) -> float:
    if (limit := parse_ratelimit_headers(headers)) and not limit.remaining:
        return limit.reset_in_seconds + 1
    after = headers.get("retry-after", "").strip()
    with contextlib.suppress(ValueError):
        return int(after) if after.isdecimal() else _seconds_until(after)
    return 0


def _seconds_until(date: str) -> float:
    return parsedate_to_datetime(date).timestamp() - time.time()


def with_retries(what: str, attempt: Callable[[], Result]) -> Result:
    def failure(state: tenacity.RetryCallState) -> TransientError:
        error = state.outcome and state.outcome.exception()
        assert isinstance(error, TransientError)
        return error

    def pause(state: tenacity.RetryCallState) -> float:
        usual = PAUSES[min(state.attempt_number, len(PAUSES)) - 1]
        return max(usual, min(failure(state).wait, LONGEST_PAUSE))

    def warn(state: tenacity.RetryCallState) -> None:
        details = {"file": what, "cause": str(failure(state)), "in_s": round(state.upcoming_sleep)}
        log.warning("download failed; retrying", **details)

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(TransientError),
        wait=pause,
        stop=tenacity.stop_after_attempt(len(PAUSES) + 1),
        before_sleep=warn,
    )
    try:
        return retrying(attempt)
    except tenacity.RetryError as error:
        raise ModelError(f"cannot download {what}: {error.last_attempt.exception()}") from None


def first_bytes(client: Any, url: str, headers: dict[str, str], count: int) -> bytes:
    """Read the start of a file with an httpx client. The real download reports any failure."""
    headers = headers | {"Range": f"bytes=0-{count - 1}"}
    options = {"headers": headers, "follow_redirects": True, "timeout": PEEK_TIMEOUT}
    with contextlib.suppress(Exception), client.stream("GET", url, **options) as reply:
        return bytes(next(reply.raise_for_status().iter_bytes(count)))
    return b""


class Progress(tqdm):  # type: ignore[misc]
    """A bar on a terminal. Elsewhere a log line every 2 s, as no bar passes through honcho."""

    disable: bool

    def __init__(self, *args: Any, **options: Any) -> None:
        options.pop("name", None)
        self._drawn = sys.stderr.isatty()
        options["desc"] = printable(options.get("desc") or "")
        options |= {"unit": "B", "unit_scale": True, "unit_divisor": 1024}
        options |= {"miniters": 1, "disable": False}
        super().__init__(*args, **options | {"mininterval": 0.1 if self._drawn else 2})

    def display(self, *args: Any, **options: Any) -> bool:
        if self._drawn:
            return bool(super().display(*args, **options))
        if self.n:
            sizes = [self.format_sizeof(size, "B") for size in (self.n, self.total) if size]
            log.info("downloading", file=self.desc.rpartition("/")[2], progress=" of ".join(sizes))
        return False

    def close(self) -> None:
        if self._drawn:
            super().close()
        elif not self.disable:
            self.display()
        self.disable = True
