"""Workloads, and one timed round of a workload on one server."""

import asyncio
import itertools
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from minivllm.api.checks import Json
from minivllm.bench.client import BenchClient
from minivllm.errors import MinivllmError

LengthRange = tuple[int, int]  # the least and the most tokens
PromptForm = Literal["ids", "text", "chat"]

IDS = range(300, 20_000)  # past the special tokens, and within any real model's vocabulary
# After a space, each word is one token in the usual vocabularies.
WORDS = (  # noqa: SIM905
    "time year people way day man thing woman life child world school state family student group "
    "country problem hand part place case week company system program question work night point "
    "home water room mother area money story fact month lot right study book eye job word business "
    "issue side kind head house service friend father power hour game line end member law car city"
).split()


@dataclass(frozen=True)
class Workload:
    """Every round has the same lengths, but new tokens that no cache has."""

    name: str = "custom"
    concurrency: int | None = 8  # None: as many as arrive
    rate: float | None = None  # arrivals a second, at random moments
    requests: int = 32
    prompt_tokens: LengthRange = (32, 96)  # after the shared prefix
    output_tokens: LengthRange = (32, 96)
    shared_prefix: int = 0
    temperature: float = 0
    top_p: float | None = None
    top_k: int | None = None
    form: PromptForm = "ids"

    @property
    def path(self) -> str:
        return "/v1/chat/completions" if self.form == "chat" else "/v1/completions"

    @property
    def title(self) -> str:
        load = [f"x{self.concurrency}"] * bool(self.concurrency)
        return " ".join([self.name, *load, *([f"{self.rate:g}/s"] if self.rate else [])])

    @property
    def counts_prompts(self) -> bool:
        """Whether the rate counts prompt tokens, which are the work if one token comes out."""
        return self.output_tokens == (1, 1)

    def bodies(self) -> list[Json]:
        lengths = random.Random(0)
        prefix = random.choices(IDS, k=self.shared_prefix)
        sampling = {"temperature": self.temperature, "top_p": self.top_p, "top_k": self.top_k}
        common: Json = {name: value for name, value in sampling.items() if value is not None}
        common |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        return [
            self._prompt(prefix + random.choices(IDS, k=lengths.randint(*self.prompt_tokens)))
            | {"max_tokens": lengths.randint(*self.output_tokens), **common}
            for _ in range(self.requests)
        ]

    def arrivals(self) -> list[float]:
        """Return when each request is due, in seconds from the round's start."""
        rng = random.Random(1)
        gaps = (rng.expovariate(self.rate) if self.rate else 0 for _ in range(self.requests - 1))
        return list(itertools.accumulate(gaps, initial=0.0))

    def _prompt(self, ids: list[int]) -> Json:
        if self.form == "ids":
            return {"prompt": ids}
        text = " ".join(WORDS[token % len(WORDS)] for token in ids)
        chat = {"messages": [{"role": "user", "content": text}]}
        return chat if self.form == "chat" else {"prompt": text}


PRESETS = {
    "solo": Workload("solo", 1, None, 2, (16, 16), (128, 128)),
    "crowd": Workload("crowd", 32, None, 32, temperature=0.8, top_p=0.95, top_k=40),
    "prefill": Workload("prefill", 1, None, 2, (896, 896), (1, 1)),
    "prefix": Workload("prefix", 8, None, 16, (16, 48), (32, 32), shared_prefix=768),
}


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
