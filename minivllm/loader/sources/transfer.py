"""What all downloads share: retries, and progress that shows in a log as well as a terminal."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from tqdm import tqdm

from minivllm.errors import ModelError
from minivllm.utils.logs import log

PAUSES = (0.5, 2.0, 5.0)  # seconds before each retry
Result = TypeVar("Result")


class TransientError(Exception):
    """A failure that another attempt may not have."""


def with_retries(what: str, attempt: Callable[[], Result]) -> Result:
    for pause in PAUSES:
        try:
            return attempt()
        except TransientError as error:
            log.warning("download failed; retrying", file=what, cause=str(error))
            time.sleep(pause)
    try:
        return attempt()
    except TransientError as error:
        raise ModelError(f"cannot download {what}: {error}") from None


class Progress(tqdm):  # type: ignore[misc]
    """Logs a line every two seconds, because a redrawn bar does not pass through honcho."""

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
