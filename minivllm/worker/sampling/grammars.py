"""Grammars, through llguidance. Compiling releases the GIL, so steps go on beside it."""

import contextlib
import functools
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

import llguidance
import numpy as np
from numpy.typing import NDArray

from minivllm.errors import RequestError
from minivllm.wire.messages import Grammar, Manifest, RequestFailed

CACHED_GRAMMARS = 8
LIMITS = llguidance.LLParserLimits(verbose_errors=False)


@dataclass(frozen=True)
class GrammarMatcher:
    """One sequence's place in its grammar."""

    matcher: llguidance.LLMatcher
    param: str  # the request's field to blame if the grammar fails
    mask_words: int

    def copy(self) -> "GrammarMatcher":
        return GrammarMatcher(self.matcher.deep_copy(), self.param, self.mask_words)

    def mask_after(self, tokens: list[int]) -> NDArray[np.int32]:
        """Consume these tokens, and return a bit for each token that may come next."""
        self.matcher.consume_tokens(tokens)
        mask = self.matcher.compute_bitmask()
        if self.matcher.is_error():
            raise _schema_error(self.matcher.get_error(), self.param)
        return np.frombuffer(mask, np.int32, self.mask_words)


@dataclass(frozen=True)
class FixedMask:
    """Stands in for a `GrammarMatcher`, where the same tokens are allowed at every position."""

    mask: NDArray[np.int32]

    def copy(self) -> "FixedMask":
        return self

    def mask_after(self, tokens: list[int]) -> NDArray[np.int32]:
        return self.mask


class Grammars:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._by_request: dict[str, Future[GrammarMatcher]] = {}
        self._build = functools.lru_cache(CACHED_GRAMMARS)(self._build_uncached)

    @functools.cached_property
    def vocabulary(self) -> llguidance.LLTokenizer | str:
        """llguidance's tokenizer, or why there is none. It holds the GIL, so load it at start."""
        model = self._manifest
        if not model.eos_tokens:
            return "it has no end token"
        try:
            text = Path(model.tokenizer_file).read_text("utf-8")
            with contextlib.suppress(ValueError):  # Gemma 3's has ids that its model lacks
                return llguidance.LLTokenizer(text, model.vocab_size, model.eos_tokens)
            return llguidance.LLTokenizer(text, None, model.eos_tokens)
        except ValueError as error:
            return f"llguidance cannot read its tokenizer: {error}"

    def expect(self, request_id: str) -> Future[GrammarMatcher]:
        """Register a grammar in the order of the messages. Any thread may then `compile` it."""
        self._by_request[request_id] = future = Future[GrammarMatcher]()
        return future

    def compile(
        self, request_id: str, grammar: Grammar, future: Future[GrammarMatcher]
    ) -> RequestFailed | None:
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(self._build(grammar.text, grammar.param))
        except RequestError as error:
            return RequestFailed.from_error(request_id, error)
        return None

    def discard(self, request_id: str) -> None:
        self._by_request.pop(request_id).cancel()

    def discard_all(self) -> None:
        self._by_request.clear()

    def new_matcher(self, request_id: str) -> GrammarMatcher:
        return self._by_request[request_id].result(timeout=0).copy()

    def allowing(self, tokens: list[int] | bytes) -> FixedMask:
        bits = np.zeros(-(-self._manifest.vocab_size // 32) * 32, bool)
        if isinstance(tokens, bytes):
            bits[: 8 * len(tokens)] = np.unpackbits(np.frombuffer(tokens, "u1"), bitorder="little")
        else:
            bits[tokens] = True
        return FixedMask(np.packbits(bits, bitorder="little").view(np.int32))

    def _build_uncached(self, text: str, param: str) -> GrammarMatcher:
        if isinstance(self.vocabulary, str):
            message = f"this model cannot follow a schema: {self.vocabulary}"
            raise RequestError(message, "unsupported_parameter", param)
        compiled = llguidance.LLMatcher(self.vocabulary, text, log_level=0, limits=LIMITS)
        matcher = GrammarMatcher(compiled, param, -(-self._manifest.vocab_size // 32))
        matcher.mask_after([])  # raises if the grammar is unusable
        return matcher


def _schema_error(error: str, param: str) -> RequestError:
    """Reword llguidance's error without its quote of the grammar, which the user never saw."""
    lines = error.rpartition("failed to compile JSON schema: ")[2].splitlines()
    unquoted = [line for line in lines if line[:1] not in " <"]
    cause = " ".join(unquoted)[:500].replace("NoExtensionBias", "no text can satisfy it")
    return RequestError(f"the schema cannot be enforced: {cause}", "invalid_schema", param)
