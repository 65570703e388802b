"""One choice of a request, as the scheduler tracks it."""

import hashlib
import struct
from dataclasses import dataclass, field

from minivllm.scheduler.speculation.acceptance import Acceptance
from minivllm.wire.messages import (
    Grammar,
    ModelRunnerOutput,
    NewSequence,
    Outputs,
    SequenceRequest,
    TokenizedRequest,
)

SUSPECT_AFTER = 2  # workers that died with it in hand, while it got no further


def hash_block(hash_input: bytes) -> bytes:
    """A recipe is the previous block's name, or zeros, and then the tokens as int32."""
    return hashlib.blake2b(hash_input, digest_size=16).digest()


@dataclass(eq=False, slots=True)
class Sequence:
    """computed <= scheduled <= known. Running it means letting the first catch up with the last."""

    id: str
    request_id: str
    request: SequenceRequest
    grammar: Grammar | None
    priority: int
    serial: int  # the order of arrival
    arrived: float
    served_at: float  # when it last got further
    max_length: int
    tokens: list[int]  # the prompt, then what has been sampled
    scored: int = 0  # positions whose scores have been passed on
    furthest: int = 0  # the most that `computed` has been
    deaths: int = 0  # since then, of workers that had it in hand
    deaths_alone: int = 0
    started: bool = False
    finished: bool = False
    acceptance: Acceptance = field(default_factory=Acceptance)

    # On its present worker
    computed: int = 0  # tokens whose keys and values are in the pool
    scheduled: int = 0  # tokens that will be, once the steps in flight return
    prefill_end: int = 0  # tokens known on admission; those after it are decoded one by one
    samples_in_flight: int = 0  # like `scheduled`, it takes every candidate for right
    steps_in_flight: int = 0
    blocks: list[int] = field(default_factory=list)
    blocks_sent: int = 0  # how many of them the worker has been told
    blocks_cached: int = 0  # how many have been offered to the prefix cache

    _names: list[bytes] = field(default_factory=list)

    @staticmethod
    def of(job: SequenceRequest, task: TokenizedRequest, serial: int, now: float) -> "Sequence":
        order = (task.priority, serial, now, now)
        longest = len(job.prompt) + job.max_tokens
        return Sequence(job.id, task.id, job, task.grammar, *order, longest, list(job.prompt))

    @property
    def known(self) -> int:
        """Includes samples still in flight: the worker has them, though we do not yet."""
        return len(self.tokens) + self.samples_in_flight

    @property
    def wanted_from(self) -> int:
        """The first position whose output it needs. The cache has none, so no hit may pass this."""
        if self.request.dimensions:
            return 0
        last = len(self.tokens) - 1
        return min(self.scored, last) if self.request.prompt_logprobs else last

    @property
    def prefilling(self) -> bool:
        return self.scheduled < self.prefill_end

    @property
    def unscheduled(self) -> int:
        return self.prefill_end - self.scheduled

    @property
    def decoding(self) -> bool:
        return self.scheduled >= self.prefill_end and self.known < self.max_length

    @property
    def suspect(self) -> bool:
        return self.deaths >= SUSPECT_AFTER

    def introduce(self, cached: int) -> NewSequence:
        """Begin on a worker that has its first `cached` tokens, whatever it had on another."""
        self.computed = self.scheduled = cached
        self.prefill_end = len(self.tokens)
        self.samples_in_flight = self.steps_in_flight = self.blocks_sent = 0
        job, tokens = self.request, list(self.tokens)
        samples = job.max_tokens > 0
        return NewSequence(
            job.id, tokens, len(job.prompt), job.sampling, samples, self.wanted_from, job.dimensions
        )

    def settle(self, draft_tokens: int, result: ModelRunnerOutput) -> None:
        """A step had room for these. Count the right ones as computed, and take back the rest."""
        right = result.verdict(self.id)[0] if self.id in result.drafted else 0
        self.computed += right
        self.scheduled -= draft_tokens - right
        self.samples_in_flight -= draft_tokens

    def advance(self, result: ModelRunnerOutput, outputs: Outputs, now: float) -> bool:
        """Pass on what a step made for it. True if that was the last of it."""
        if self.computed > self.furthest:
            self.furthest, self.served_at = self.computed, now
            self.deaths = self.deaths_alone = 0
        if logprobs := result.logprobs.get(self.id):
            self.scored += len(logprobs)
            outputs.logprobs.setdefault(self.id, []).extend(logprobs)
        if tokens := result.tokens.get(self.id):
            self.samples_in_flight -= 1
            self.tokens += tokens
            outputs.tokens.setdefault(self.id, []).extend(tokens)
            return len(self.tokens) >= self.max_length or tokens[-1] in self.request.end_tokens
        if read := self.computed == self.max_length:
            outputs.read[self.id] = result.embeddings.get(self.id)
        return read

    def block_hashes(self, block_size: int) -> list[bytes]:
        """For each full block, a name for its tokens and all before them."""
        while (len(self._names) + 1) * block_size <= len(self.tokens):
            self._names.append(hash_block(self.hash_input(len(self._names), block_size)))
        return self._names

    def hash_input(self, index: int, block_size: int) -> bytes:
        tokens = self.tokens[index * block_size : (index + 1) * block_size]
        return struct.pack(f"<16s{block_size}i", self._names[index - 1] if index else b"", *tokens)
