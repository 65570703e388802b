"""The requests of a round. Every round has the same lengths, but new tokens that no cache has."""

import itertools
import random
from dataclasses import dataclass
from typing import Literal

from minivllm.api.checks import Json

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
