"""A request as the scheduler tracks it."""

import hashlib
from array import array
from dataclasses import dataclass, field

from minivllm.wire.messages import NewSequence
from minivllm.wire.parts import Job


@dataclass(eq=False)
class Sequence:
    """computed <= scheduled <= known. Running it means letting the first catch up with the last."""

    job: Job
    arrived: float
    tokens: list[int]  # the prompt, then what has been sampled
    computed: int = 0  # tokens whose keys and values are in the pool
    scheduled: int = 0  # tokens that will be, once the steps in flight return
    prefill_end: int = 0  # tokens known on admission; those after it are decoded one by one
    scored: int = 0  # positions whose scores have been passed on
    draws_in_flight: int = 0
    steps_in_flight: int = 0
    started: bool = False
    finished: bool = False

    blocks: list[int] = field(default_factory=list)
    blocks_sent: int = 0  # how many of them the worker has been told
    blocks_published: int = 0  # how many have been offered to the prefix cache
    _hashes: list[bytes] = field(default_factory=list)

    @property
    def id(self) -> str:
        return self.job.id

    @property
    def known(self) -> int:
        """Includes samples still in flight: the worker has them, though we do not yet."""
        return len(self.tokens) + self.draws_in_flight

    @property
    def max_length(self) -> int:
        return len(self.job.prompt) + self.job.max_tokens

    @property
    def wanted_from(self) -> int:
        """The first position whose output it needs. The cache has none, so no hit may pass this."""
        if self.job.dimensions:
            return 0
        last = len(self.tokens) - 1
        return min(self.scored, last) if self.job.scores_prompt else last

    @property
    def prefilling(self) -> bool:
        return self.scheduled < self.prefill_end

    @property
    def decoding(self) -> bool:
        return not self.prefilling and self.known < self.max_length

    def introduction(self) -> NewSequence:
        job, tokens = self.job, list(self.tokens)
        draws = job.max_tokens > 0
        return NewSequence(
            job.id, tokens, len(job.prompt), job.sampling, draws, self.wanted_from, job.dimensions
        )

    def block_hashes(self, block_size: int) -> list[bytes]:
        """For each full block, a name for its tokens and all before them."""
        while (end := (len(self._hashes) + 1) * block_size) <= len(self.tokens):
            before = self._hashes[-1] if self._hashes else b""
            content = array("i", self.tokens[end - block_size : end]).tobytes()
            self._hashes.append(hashlib.blake2b(before + content, digest_size=16).digest())
        return self._hashes
