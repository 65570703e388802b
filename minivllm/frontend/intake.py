"""The memory that requests' bodies may hold, and the threads that check the large ones."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

from minivllm.api.checks import MAX_BODY_BYTES
from minivllm.api.parsing import Tally, counted
from minivllm.errors import RequestError

SMALL = 16 << 10  # bytes; such a body is always taken, since the queue's length bounds their sum
LARGE = 1 << 20  # bytes; over this, a body has less room and a thread of its own kind
LARGE_SHARE = 0.75  # of the room
VALUE_BYTES = 40  # what a parsed value costs, as a token id does

Result = TypeVar("Result")


class Intake:
    def __init__(self, megabytes: int) -> None:
        self.capacity = megabytes << 20
        self.held = 0
        self.uploads: dict[Share, Callable[[], None]] = {}  # unfinished, with how to end each
        self._threads = {large: ThreadPoolExecutor(1, "intake") for large in (False, True)}

    def make_room(self, share: "Share") -> None:
        """End the uploads that have held the most for the longest, until `share` fits."""
        room = self.capacity * (LARGE_SHARE if share.size > LARGE else 1)
        now = time.monotonic()
        while self.held > room and self.held > share.size:  # a lone request always fits
            worst = max(self.uploads, key=lambda u: u.size * (now - u.began), default=share)
            freeable = sum(each.size for each in self.uploads if each is not share)
            if worst is share or self.held - freeable > max(room, share.size):
                raise self.refusal()
            self.uploads[worst]()
            worst.close()

    def refusal(self) -> RequestError:
        cause = f"requests hold its request_memory_mb of {self.capacity >> 20}"
        return RequestError(
            f"the server is overloaded: {cause}; try again", "overloaded", None, 503
        )

    async def check(self, share: "Share", work: Callable[[], Result], quick: bool) -> Result:
        """Run `work`, which parses and checks a body. Unless it is `quick`, the loop goes on."""
        if quick:
            with counted(Tally()):
                return work()
        thread = self._threads[share.size > LARGE]
        tally = Tally(large=True)
        outcome = await asyncio.get_running_loop().run_in_executor(thread, _run, work, tally)
        if isinstance(outcome, RequestError):
            raise outcome
        share.resize(share.size + VALUE_BYTES * tally.values)
        return outcome


@dataclass(eq=False)
class Share:
    """One request's part of the memory, from its first byte until its reply ends."""

    intake: Intake
    size: int = 0
    began: float = field(default_factory=time.monotonic)

    def resize(self, size: int) -> None:
        """Raise a refusal if there is no room."""
        self.intake.held += size - self.size
        self.size = size
        if size > SMALL or self in self.intake.uploads:
            self.intake.make_room(self)

    def close(self) -> None:
        self.intake.uploads.pop(self, None)
        self.intake.held -= self.size
        self.size = 0

    def hand_over(self) -> "Share":
        """Return a share with these bytes, for a request that outlives its connection."""
        heir = Share(self.intake, self.size)
        self.size = 0
        return heir


def interrupt(limit: asyncio.Timeout) -> None:
    """End the upload that waits under this limit."""
    if not limit.expired():
        limit.reschedule(0)


def too_large() -> RequestError:
    return RequestError(f"the body is over {MAX_BODY_BYTES} bytes", "body_too_large", status=413)


def detached(error: RequestError) -> RequestError:
    """Drop an error's frames. They hold its request in a cycle, which the GC frees only late."""
    error.__context__ = error.__cause__ = None
    return error.with_traceback(None)


def _run(work: Callable[[], Result], tally: Tally) -> Result | RequestError:
    try:
        with counted(tally):
            return work()
    except RequestError as error:
        return detached(error)
