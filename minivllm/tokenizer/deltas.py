"""A sequence's deltas: its echoed prompt, then each token's text, reasoning, logprobs and calls."""

from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice

from minivllm.tokenizer.incremental import IncrementalDetokenizer, Utf8Decoder
from minivllm.tokenizer.parsers import make_parser
from minivllm.tokenizer.parsers.base import Parsed, ReplyParser
from minivllm.tokenizer.parsers.reasoning import ReasoningParser
from minivllm.tokenizer.token_bytes import TokenBytes
from minivllm.wire.messages import Logprob, Logprobs, OutputDelta, Progress, Started


class DeltaWriter:
    def __init__(
        self, started: Started, token_bytes: TokenBytes, labels: Sequence[str] = ()
    ) -> None:
        """`labels` are those of the model's classifier."""
        self._labels = labels
        self._request = request = started.request
        self._id = request.id
        self._token_bytes = token_bytes
        self._detokenizer = IncrementalDetokenizer(started, token_bytes)
        self._parser = self._reasoning = None
        if markup := request.markup:
            self._parser = make_parser(markup, request.calling)
            if request.thinking != "no":
                self._reasoning = ReasoningParser(request.thinking, markup.think, markup.end_think)
        self._logprobs: deque[Logprobs] = deque()  # of tokens that have yet to come
        self._prompt_logprobs_left = len(request.prompt) - 1 if request.prompt_logprobs else 0
        self._prompt_offsets = self._find_prompt_offsets()

    def echo(self) -> list[OutputDelta]:
        request = self._request
        if request.echo is None:
            return []
        first = self._logprob(request.prompt[0], None, next(self._prompt_offsets))
        logprobs = [first] if request.prompt_logprobs else None
        return [OutputDelta(self._id, None, request.echo, logprobs=logprobs)]

    def replay(self, progress: Progress) -> None:
        """Pass over what the client has had, to the state in which that left the last writer."""
        scored = max(0, progress.prompt_logprobs - 1)
        self._prompt_logprobs_left -= scored
        deque(islice(self._prompt_offsets, scored), maxlen=0)
        self.add_tokens(progress.tokens)

    def add_logprobs(self, logprobs: list[Logprobs]) -> list[OutputDelta]:
        """Return the prompt's logprobs at once, and keep the reply's until their tokens come."""
        prompt = self._request.prompt
        tokens = prompt[len(prompt) - self._prompt_logprobs_left :][: len(logprobs)]
        self._prompt_logprobs_left -= len(tokens)
        self._logprobs.extend(logprobs[len(tokens) :])
        entries = list(map(self._logprob, tokens, logprobs, self._prompt_offsets))
        return [OutputDelta(self._id, None, "", logprobs=entries)] if entries else []

    def add_tokens(self, tokens: list[int]) -> list[OutputDelta]:
        detokenizer = self._detokenizer
        deltas = []
        for token in tokens:
            if detokenizer.finish:  # tokens still come while an abort travels
                break
            logprobs = None
            if self._logprobs:
                offset = len(self._request.echo or "") + detokenizer.characters
                logprobs = [self._logprob(token, self._logprobs.popleft(), offset)]
            text = detokenizer.push(token)
            reasoning, calls = "", None
            if self._reasoning:
                reasoning, text = self._reasoning.parse(text, last=bool(detokenizer.finish))
            if self._parser:
                parsed = self._parse(text, self._parser)
                reasoning += parsed.reasoning
                text, calls = parsed.content, parsed.calls or None
            row = (self._id, token, text, detokenizer.finish, logprobs, calls, None, reasoning)
            deltas.append(tuple.__new__(OutputDelta, row))  # twice as fast as the constructor
        return deltas

    def finish_without_tokens(self, embedding: bytes | None) -> list[OutputDelta]:
        """A classifier's text is the label with the best score."""
        finish = self._detokenizer.end("length")
        label = ""
        if embedding and self._request.pooling and self._request.pooling.scores:
            scores = array("f", embedding)
            label = self._labels[scores.index(max(scores))]
        return [OutputDelta(self._id, None, label, finish, embedding=embedding)]

    def _parse(self, text: str, parser: ReplyParser) -> Parsed:
        """Parse a token's text, and amend how the reply finishes."""
        finish = self._detokenizer.finish
        parsed = parser.parse(text, bool(finish), bool(finish and finish.reason == "length"))
        if parser.full and not finish:
            self._detokenizer.end("tool_calls", early=True)
        elif parser.count and finish and finish.reason == "stop":
            finish.reason = "tool_calls"
        return parsed

    def _logprob(self, token: int, logprobs: Logprobs | None, offset: int) -> Logprob:
        logprob, top_tokens, top_values = logprobs or (None, [], [])
        display = self._token_bytes.display
        top = list(zip(top_tokens, map(display, top_tokens), top_values, strict=True))
        return Logprob(token, display(token), logprob, top, offset)

    def _find_prompt_offsets(self) -> Iterator[int]:
        """Yield where each prompt token begins in the echo, which may lack a BOS or first space."""
        text = self._request.echo or ""
        utf8 = Utf8Decoder("replace")
        at = 0
        for token in self._request.prompt:
            yield at
            word = utf8.decode(self._token_bytes.display(token))
            at += next(len(each) for each in (word, word[1:], "") if text.startswith(each, at))
