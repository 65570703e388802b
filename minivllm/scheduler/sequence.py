"""One choice of a request, as the scheduler tracks it."""

from dataclasses import dataclass

from minivllm.wire import messages as m

SUSPECT_AFTER = 2  # worker crashes with a sequence in flight, and no progress in between
DECAY = 0.9  # of an `Acceptance`, for each step with draft tokens
MIN_VERIFIED = 4  # draft tokens, before a pause in drafting can begin
FIRST_PAUSE, LONGEST_PAUSE = 16, 128  # decodes


class Sequence:
    """A prompt and its reply so far. Always, num_computed <= num_scheduled <= num_known."""

    def __init__(
        self, request: m.SequenceRequest, parent: m.TokenizedRequest, serial: int, now: float
    ) -> None:
        self.id = request.id
        self.request = request
        self.request_id = parent.id
        self.grammar = parent.grammar
        self.pixels = parent.pixels
        self.priority = parent.priority
        self.caller = request.caller
        self.serial = serial  # the order of arrival
        self.arrived_at = self.progressed_at = now
        self.tokens = list(request.prompt)  # the prompt, then the sampled tokens
        self.max_length = len(request.prompt) + request.max_tokens
        self.block_hashes: list[bytes] = []  # filled on demand by cache/hashing.py
        self.root: bytes | None = None  # of those hashes, if a snapshot gives it and not a salt
        self.num_logprobs = 0  # positions whose logprobs have been passed on
        self.most_computed = 0  # on any worker; passing this counts as progress
        self.crashes = self.crashes_alone = 0  # of workers running it, since its last progress
        self.started = self.finished = False
        self.internal = False  # it only fills one worker's cache, and no client awaits it
        self.acceptance = Acceptance()
        self.checkpoints: set[int] = set()  # block boundaries where other prompts may branch off

        # On its present worker
        self.num_computed = 0  # tokens whose keys and values are in the cache
        self.num_scheduled = 0  # tokens that will be computed once the steps in flight return
        self.prefill_end = 0  # tokens known on admission; later ones are decoded one by one
        self.samples_in_flight = 0  # like `num_scheduled`, counts every draft token as accepted
        self.steps_in_flight = 0

        # Set by that worker's cache manager
        self.num_slots = 0  # tokens that the cache has room for
        self.blocks: list[int] = []  # of cache group 0
        self.new_blocks: list[int] = []  # not yet sent to the worker
        self.new_entries: list[m.TableEntry] = []  # likewise, of the other groups
        self.num_cached_blocks = 0  # offered to the prefix cache

    @property
    def num_known(self) -> int:
        """Count the tokens that the worker has, including samples still in flight."""
        return len(self.tokens) + self.samples_in_flight

    @property
    def output_start(self) -> int:
        """Return the first position whose logits or hidden state this sequence needs.

        The prefix cache holds only keys and values, so a cache hit must end before this position.
        """
        if self.request.dimensions:
            return self.request.pooling.first if self.request.pooling else 0
        last = len(self.tokens) - 1
        return min(self.num_logprobs, last) if self.request.prompt_logprobs else last

    @property
    def prefill_left(self) -> int:
        return self.prefill_end - self.num_scheduled

    @property
    def decoding(self) -> bool:
        return self.num_scheduled >= self.prefill_end and self.num_known < self.max_length

    @property
    def suspect(self) -> bool:
        """Whether this sequence may be what crashes workers, and so must run alone."""
        return self.crashes >= SUSPECT_AFTER

    def indivisible(self, end: int) -> range:
        """Return the tokens around `end` that see each other, so that no chunk may end there."""
        if self.request.whole:
            return range(len(self.tokens) if end < len(self.tokens) else 0)
        images = (each for each in self.request.images if each.whole)
        return next((range(i.start, i.end) for i in images if i.start < end < i.end), range(0))

    def least_chunk(self) -> int:
        return max(1, self.indivisible(self.num_scheduled + 1).stop - self.num_scheduled)

    def resume(self, progress: m.Progress) -> None:
        """Go on from where its client is, as after a preemption."""
        self.started = True
        self.tokens += progress.tokens
        self.num_logprobs = max(0, progress.prompt_logprobs - 1) + len(progress.tokens)

    def start_on_worker(self, num_cached: int) -> m.NewSequence:
        """Drop the counts from any earlier admission, and describe the sequence to the worker."""
        self.num_computed = self.num_scheduled = num_cached
        self.prefill_end = len(self.tokens)
        self.samples_in_flight = self.steps_in_flight = 0
        return m.NewSequence(
            id=self.id,
            tokens=list(self.tokens),
            prompt_length=len(self.request.prompt),
            sampling=self.request.sampling,
            samples=self.request.max_tokens > 0,
            output_start=self.output_start,
            dimensions=self.request.dimensions,
            pooling=self.request.pooling,
            images=self.request.images,
            adapter=self.request.adapter,
            cache_salt=self.request.cache_salt,
        )

    def resolve_drafts(self, max_drafts: int, output: m.ModelRunnerOutput) -> None:
        """Count a step's accepted draft tokens as computed, and unschedule the others."""
        accepted = output.draft_counts(self.id)[0] if self.id in output.drafted else 0
        self.num_computed += accepted
        self.num_scheduled -= max_drafts - accepted
        self.samples_in_flight -= max_drafts

    def append_output(self, output: m.ModelRunnerOutput, outputs: m.Outputs, now: float) -> bool:
        """Add this sequence's part of a step to `outputs`. Return whether it has finished."""
        if self.num_computed > self.most_computed:
            self.most_computed = self.num_computed
            self.progressed_at = now
            self.crashes = self.crashes_alone = 0
        if logprobs := output.logprobs.get(self.id):
            self.num_logprobs += len(logprobs)
            outputs.logprobs.setdefault(self.id, []).extend(logprobs)
        if tokens := output.tokens.get(self.id):
            self.samples_in_flight -= 1
            self.tokens += tokens
            outputs.tokens.setdefault(self.id, []).extend(tokens)
            return len(self.tokens) >= self.max_length or tokens[-1] in self.request.end_tokens
        if finished := self.num_computed == self.max_length:  # it asked for no tokens
            outputs.read[self.id] = output.embeddings.get(self.id)
        return finished


@dataclass(slots=True)
class Acceptance:
    """How often the draft tokens of a sequence, or of a kind of request, were accepted of late."""

    accepted: float = 0
    verified: float = 0
    proven: bool = False  # enough draft tokens were verified, and enough of those accepted
    _pause: int = 0
    _pause_left: int = 0

    @property
    def probability(self) -> float:
        """Estimate the chance that the next draft token is accepted, from a prior of 0.8."""
        return (self.accepted + 1.6) / (self.verified + 2)

    def try_draft(self) -> bool:
        """Return whether to draft now. During a pause, each call counts one decode off it."""
        paused = self._pause_left > 0
        self._pause_left -= paused
        return not paused

    def record(self, accepted: int, verified: int, min_rate: float) -> None:
        self.accepted = DECAY * self.accepted + accepted
        self.verified = DECAY * self.verified + verified
        if self.verified < MIN_VERIFIED:
            return
        self.proven = self.accepted >= min_rate * self.verified
        if self.proven:
            self._pause_left = self._pause = 0
        else:  # the probe after the pause starts afresh
            self._pause_left = self._pause = min(LONGEST_PAUSE, max(FIRST_PAUSE, 2 * self._pause))
            self.accepted = self.verified = 0
