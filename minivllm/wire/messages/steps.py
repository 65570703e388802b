"""A step, from the scheduler to a worker, and its output."""

from msgspec import field

from minivllm.wire.messages.base import Message
from minivllm.wire.messages.images import Image
from minivllm.wire.messages.parts import Logprobs, Sampling
from minivllm.wire.messages.pooling import PoolingTask
from minivllm.wire.messages.ring import RequestFailed

TableEntry = tuple[int, int, int]  # a cache group, an index in its block table, and a block


class ModelRunnerOutput(Message, tag="StepResult"):
    worker: str
    step: int
    tokens: dict[str, list[int]] = {}  # by sequence id, as are the next three
    logprobs: dict[str, list[Logprobs]] = field(default_factory=dict, name="scores")
    embeddings: dict[str, bytes] = {}
    failed: dict[str, RequestFailed] = {}
    padding: int = 0  # rows computed beyond those scheduled
    seconds: float = 0
    sampled_at: float = 0  # Unix time
    short_of_memory: bool = False  # an allocation failed, though perhaps not for good
    drafted: dict[str, int] = field(default_factory=dict, name="guessed")  # how many draft tokens
    draft_seconds: float = field(default=0, name="guessing_seconds")

    def draft_counts(self, sequence_id: str) -> tuple[int, int]:
        """Count a sequence's draft tokens: accepted, and verified (up to the first rejected)."""
        accepted = len(self.tokens[sequence_id]) - 1
        return accepted, min(accepted + 1, self.drafted[sequence_id])


class NewSequence(Message, tag="NewSequence"):
    id: str
    tokens: list[int]
    prompt_length: int
    sampling: Sampling
    samples: bool = field(name="draws")  # false if it asks for no tokens
    output_start: int = field(name="wanted_from")  # the first position whose output is needed
    dimensions: int  # this and the rest are as in its `SequenceRequest`
    pooling: PoolingTask | None = None
    images: list[Image] = []
    adapter: str = ""
    cache_salt: str = ""


class Prefill(Message, tag="Prefill"):
    id: str
    start: int
    length: int


class SchedulerOutput(Message, tag="Step"):
    """The changes since the last step, applied in this order, and then the work.

    A decode names no token: the worker feeds in its own last sample, so a step can be scheduled
    before the previous one has returned. A prefill that reaches the last known token samples too.
    """

    number: int
    forget: list[str]
    new: list[NewSequence]
    blocks: dict[str, list[int]]  # to append to each block table of cache group 0
    decodes: list[str]
    prefills: list[Prefill]
    max_drafts: dict[str, int] = field(default_factory=dict, name="guesses")  # for some decodes
    # For a selective proposer: the step's cost by its number of draft tokens, and the setting.
    draft_costs: list[float] = []
    min_acceptance: float = 0
    entries: dict[str, list[TableEntry]] = {}  # for the other groups' tables, after `blocks`
