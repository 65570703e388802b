"""What all downloads share: retries, and progress that shows in a log as well as a terminal."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import tenacity
from tqdm import tqdm

from minivllm.errors import ModelError
from minivllm.utils.logs import log

PAUSES = (0.5, 2.0, 5.0)  # seconds before each retry
PEEK_TIMEOUT = 5  # seconds
Result = TypeVar("Result")


class TransientError(Exception):
    """A failure that another attempt may not have."""


def with_retries(what: str, attempt: Callable[[], Result]) -> Result:
    def warn(state: tenacity.RetryCallState) -> None:
        assert state.outcome
        log.warning("download failed; retrying", file=what, cause=str(state.outcome.exception()))

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(TransientError),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, PAUSES)),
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
    """A progress bar that logs a line every 2 s, as a redrawn bar does not pass through honcho."""

    disable: bool

    def __init__(self, *args: Any, **options: Any) -> None:
        options.pop("name", None)
        super().__init__(*args, **options | {"mininterval": 2, "miniters": 1, "disable": False})

    def display(self, *_: Any, **__: Any) -> bool:
        if self.n:
            sizes = [self.format_sizeof(size, "B") for size in (self.n, self.total) if size]
            log.info("downloading", file=self.desc.rpartition("/")[2], progress=" of ".join(sizes))
        return False

    def close(self) -> None:
        if not self.disable:
            self.display()
        self.disable = True
