"""Grammars, through llguidance. Compiling releases the GIL, so steps go on beside it."""

import contextlib
import functools
from concurrent.futures import Future
from pathlib import Path

import llguidance
import numpy as np
from numpy.typing import NDArray

from minivllm.errors import RequestError
from minivllm.wire.messages import Grammar, Manifest, RequestFailed

KEPT_GRAMMARS = 8
LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class GrammarMatcher:
    """One sequence's place in its grammar."""

    def __init__(self, matcher: llguidance.LLMatcher, param: str, words: int) -> None:
        self._matcher, self._param, self._words = matcher, param, words

    def copy(self) -> "GrammarMatcher":
        return GrammarMatcher(self._matcher.deep_copy(), self._param, self._words)

    def mask_after(self, tokens: list[int]) -> NDArray[np.int32]:
        """Take these tokens, and return a bit for each token that may come next."""
        self._matcher.consume_tokens(tokens)
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise _unusable(self._matcher.get_error(), self._param)
        return np.frombuffer(mask, np.int32, self._words)


class Grammars:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._by_request: dict[str, Future[GrammarMatcher]] = {}
        self._build = functools.lru_cache(KEPT_GRAMMARS)(self._build_anew)

    @functools.cached_property
    def vocabulary(self) -> llguidance.LLTokenizer | str:
        """Or why there is none. Reading it holds the GIL for a while: do so before serving."""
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

    def expect(self, request: str) -> Future[GrammarMatcher]:
        """Call this in the order of the worker's messages, and then `compile` on any thread."""
        self._by_request[request] = Future()
        return self._by_request[request]

    def compile(
        self, request: str, grammar: Grammar, slot: Future[GrammarMatcher]
    ) -> RequestFailed | None:
        try:
            if slot.set_running_or_notify_cancel():
                slot.set_result(self._build(grammar.text, grammar.param))
        except RequestError as error:
            return RequestFailed.because(request, error)
        return None

    def discard(self, request: str) -> None:
        self._by_request.pop(request).cancel()

    def new_matcher(self, request: str) -> GrammarMatcher:
        return self._by_request[request].result(timeout=0).copy()

    def _build_anew(self, text: str, param: str) -> GrammarMatcher:
        if isinstance(self.vocabulary, str):
            message = f"this model cannot follow a schema: {self.vocabulary}"
            raise RequestError(message, "unsupported_parameter", param)
        matcher = llguidance.LLMatcher(self.vocabulary, text, log_level=0, limits=LIMITS)
        new_matcher = GrammarMatcher(matcher, param, -(-self._manifest.vocab_size // 32))
        new_matcher.mask_after([])
        return new_matcher


def _unusable(error: str, param: str) -> RequestError:
    """llguidance goes on to quote the grammar, which the user never saw."""
    lines = error.rpartition("failed to compile JSON schema: ")[2].splitlines()
    said = [line for line in lines if line[:1] not in " <"]
    cause = " ".join(said)[:500].replace("NoExtensionBias", "no text can satisfy it")
    return RequestError(f"the schema cannot be enforced: {cause}", "invalid_schema", param)
