"""How a live change waits without holding up the steps: it yields, and is resumed at each flush."""

from collections.abc import Callable, Generator
from typing import TypeVar

from minivllm.control.replica import PendingCall
from minivllm.wire.messages import CallResult

Result = TypeVar("Result")
Waiting = Generator[None, None, Result]


def until(condition: Callable[[], bool]) -> Waiting[None]:
    while not condition():
        yield


def outcome(call: PendingCall) -> Waiting[CallResult]:
    while call.done is None:
        yield
    return call.done
