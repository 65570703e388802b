"""Send one round of a workload to one server, and time every event."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from minivllm.api.checks import Json
from minivllm.bench.client import Client
from minivllm.bench.workloads import Workload
from minivllm.errors import MinivllmError


@dataclass(frozen=True)
class Target:
    name: str
    client: Client
    model: str


@dataclass
class Timed:
    """One request. Its times are seconds on one clock."""

    sent_at: float
    asked: int  # tokens
    arrivals: list[float] = field(default_factory=list)
    usage: Json | None = None
    error: str | None = None

    @property
    def output_tokens(self) -> int:
        return int(self.usage["completion_tokens"]) if self.usage else len(self.arrivals)


@dataclass(frozen=True)
class Round:
    seconds: float
    requests: list[Timed]


async def run_round(
    target: Target, workload: Workload, bodies: list[Json], done: Callable[[], object]
) -> Round:
    seats, began = asyncio.Semaphore(workload.concurrency or len(bodies)), time.perf_counter()

    async def send(body: Json, delay: float) -> Timed:
        await asyncio.sleep(delay)
        async with seats:
            # At a set rate, the wait for a seat is the server's doing, and so it counts.
            timed = Timed(
                began + delay if workload.rate else time.perf_counter(), body["max_tokens"]
            )
            try:
                await _stream(target, workload.path, body, timed)
            except MinivllmError as error:
                timed.error = str(error)
        done()
        return timed

    requests = await asyncio.gather(*map(send, bodies, workload.arrivals()))
    return Round(time.perf_counter() - began, requests)


async def _stream(target: Target, path: str, body: Json, timed: Timed) -> None:
    ended = False
    try:
        async for event in target.client.events(path, body | {"model": target.model}):
            if usage := event.get("usage"):
                timed.usage = {
                    key: int(usage[key]) for key in ("prompt_tokens", "completion_tokens")
                }
                ended = ended or not event.get("choices")
            for choice in event.get("choices") or ():
                ended = ended or bool(choice.get("finish_reason"))
                if _has_token(choice) or (ended and not timed.arrivals):
                    timed.arrivals.append(time.perf_counter())
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise MinivllmError(f"an event is not in OpenAI's form: {error!r}") from None
    if not (ended and timed.arrivals):
        raise MinivllmError("the reply was cut off, or was not a stream")


def _has_token(choice: Json) -> bool:
    """Some servers begin with an event that only names the role, or end with an empty one."""
    delta = choice.get("delta") or {}
    said = choice.get("text") or any(value for key, value in delta.items() if key != "role")
    return bool(said) or not (choice.get("finish_reason") or "role" in delta)
