"""Send one round of a workload to one server, and time every event."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from minivllm.api.checks import Json
from minivllm.bench.client import BenchClient
from minivllm.bench.workloads import Workload
from minivllm.errors import MinivllmError


@dataclass(frozen=True)
class Target:
    name: str
    client: BenchClient
    model: str


@dataclass
class RequestTiming:
    """When one request was sent and its tokens arrived, in seconds on one clock."""

    sent_at: float
    max_tokens: int
    arrivals: list[float] = field(default_factory=list)
    usage: Json | None = None
    error: str | None = None

    @property
    def output_tokens(self) -> int:
        return int(self.usage["completion_tokens"]) if self.usage else len(self.arrivals)


@dataclass(frozen=True)
class Round:
    seconds: float
    requests: list[RequestTiming]


async def run_round(
    target: Target, workload: Workload, bodies: list[Json], on_done: Callable[[], object]
) -> Round:
    slots = asyncio.Semaphore(workload.concurrency or len(bodies))
    began = time.perf_counter()

    async def send(body: Json, delay: float) -> RequestTiming:
        await asyncio.sleep(delay)
        async with slots:
            # At a set rate, the wait for a slot is the server's doing, and so it counts.
            sent_at = began + delay if workload.rate else time.perf_counter()
            timing = RequestTiming(sent_at, body["max_tokens"])
            try:
                await _stream(target, workload.path, body, timing)
            except MinivllmError as error:
                timing.error = str(error)
        on_done()
        return timing

    requests = await asyncio.gather(*map(send, bodies, workload.arrivals()))
    return Round(time.perf_counter() - began, requests)


async def _stream(target: Target, path: str, body: Json, timing: RequestTiming) -> None:
    ended = False
    events = target.client.events(path, body | {"model": target.model})
    try:
        async for event in events:
            if usage := event.get("usage"):
                timing.usage = {k: int(usage[k]) for k in ("prompt_tokens", "completion_tokens")}
                ended = ended or not event.get("choices")
            for choice in event.get("choices") or ():
                ended = ended or bool(choice.get("finish_reason"))
                if _has_token(choice) or (ended and not timing.arrivals):
                    timing.arrivals.append(time.perf_counter())
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise MinivllmError(f"an event is not in OpenAI's form: {error!r}") from None
    finally:
        await events.aclose()
    if not (ended and timing.arrivals):
        raise MinivllmError("the reply was cut off, or was not a stream")


def _has_token(choice: Json) -> bool:
    """Some servers begin with an event that only names the role, or end with an empty one."""
    delta = choice.get("delta") or {}
    text = choice.get("text") or any(value for key, value in delta.items() if key != "role")
    return bool(text) or not (choice.get("finish_reason") or "role" in delta)
