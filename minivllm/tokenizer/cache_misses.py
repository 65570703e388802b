"""Say why a prompt missed the prefix cache: where it left its caller's closest earlier prompt."""

import bisect
from array import array
from dataclasses import dataclass

from minivllm.tokenizer.token_bytes import TokenBytes
from minivllm.wire import messages as m

MIN_TOKENS = 64  # two blocks: a shorter prompt, or a smaller loss, is not worth a report
MAX_PROMPTS = 256  # that are remembered, of all callers
MAX_BYTES = 16 << 20
CONTEXT = 12  # tokens that are shown on each side
WIDTH = array("i").itemsize


@dataclass(eq=False, slots=True)
class Prompt:
    request_id: str
    caller: tuple[int, str]  # the model's instance, and the salt
    packed: bytes

    def __len__(self) -> int:
        return len(self.packed) // WIDTH

    def text(self, start: int, end: int, token_bytes: TokenBytes) -> str:
        tokens = memoryview(self.packed).cast("i")[max(0, start) : end]
        return b"".join(map(token_bytes.display, tokens)).decode(errors="replace")


class RecentPrompts:
    def __init__(self) -> None:
        self._prompts: list[Prompt] = []  # the oldest first
        self._size = 0

    def explain(self, started: m.Started, token_bytes: TokenBytes) -> m.CacheMiss | None:
        """Remember the prompt of a request's first choice, and return its miss if it had one."""
        request, cached = started.request, started.cached_tokens
        if len(request.prompt) < MIN_TOKENS or request.dimensions or request.prompt_logprobs:
            return None  # the last two need every position computed
        if request.images:
            return None  # its tokens do not tell them apart
        request_id, choice = m.split_sequence_id(request.id)
        if choice:
            return None
        caller = (request.instance, request.cache_salt)
        prompt = Prompt(request_id, caller, array("i", request.prompt).tobytes())
        earlier, shared = self._closest(prompt)
        self._remember(prompt, earlier if earlier and shared == len(earlier) else None)
        if not earlier:
            return None
        left = cached <= shared < min(len(prompt), len(earlier))
        if not left and shared - cached < MIN_TOKENS:
            return None
        return m.CacheMiss(
            id=request_id,
            earlier_id=earlier.request_id,
            position=shared,
            prompt_tokens=len(prompt),
            cached_tokens=cached,
            before=prompt.text(shared - CONTEXT, shared, token_bytes),
            text=prompt.text(shared, shared + CONTEXT, token_bytes),
            earlier_text=earlier.text(shared, shared + CONTEXT, token_bytes),
        )

    def _closest(self, prompt: Prompt) -> tuple[Prompt | None, int]:
        """Return the latest prompt with the longest common prefix, and that prefix's length."""
        view = memoryview(prompt.packed)
        closest, shared = None, 0
        to_beat = view[:0]
        for other in reversed(self._prompts):
            if other.caller == prompt.caller and other.packed.startswith(to_beat):
                closest, shared = other, _common_length(view, other.packed)
                if shared == len(prompt):
                    break
                to_beat = view[: WIDTH * (shared + 1)]
        return closest, shared

    def _remember(self, prompt: Prompt, extended: Prompt | None) -> None:
        """A prompt takes the place of one that it `extended`, so a conversation is kept once."""
        if extended:
            self._forget(extended)
        self._prompts.append(prompt)
        self._size += len(prompt.packed)
        while len(self._prompts) > MAX_PROMPTS or self._size > MAX_BYTES:
            self._forget(self._prompts[0])

    def _forget(self, prompt: Prompt) -> None:
        self._prompts.remove(prompt)
        self._size -= len(prompt.packed)


def _common_length(ours: memoryview, theirs: bytes) -> int:
    ends = range(WIDTH, len(ours) + 1, WIDTH)
    return bisect.bisect_left(ends, True, key=lambda end: not theirs.startswith(ours[:end]))
