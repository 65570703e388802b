"""How a live change waits without holding up the steps: it yields, and is resumed at each flush."""

from collections.abc import Callable, Generator
from typing import TypeVar

from minivllm.scheduler.replica import Errand
from minivllm.wire.messages import Done

Result = TypeVar("Result")
Waiting = Generator[None, None, Result]


def until(condition: Callable[[], bool]) -> Waiting[None]:
    while not condition():
        yield


def outcome(errand: Errand) -> Waiting[Done]:
    while errand.done is None:
        yield
    return errand.done
