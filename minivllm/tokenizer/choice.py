"""One job's pieces: its echoed prompt, then each token's text, reasoning, logprobs and calls."""

from collections import deque
from collections.abc import Iterator

from minivllm.tokenizer.incremental import IncrementalDetokenizer, Utf8Decoder
from minivllm.tokenizer.parsers.reasoning import ReasoningParser
from minivllm.tokenizer.parsers.tool_calls import ToolCallParser
from minivllm.tokenizer.token_bytes import TokenBytes
from minivllm.wire.messages import Logprob, Logprobs, OutputDelta, Started


class ChoiceWriter:
    def __init__(self, started: Started, token_bytes: TokenBytes) -> None:
        self.ended = False
        self._job, self._token_bytes = started.request, token_bytes
        self._stream = IncrementalDetokenizer(started, token_bytes)
        self._calls = ToolCallParser(self._job.calling) if self._job.calling else None
        thinking = self._job.thinking
        self._reasoning = None if thinking == "no" else ReasoningParser(thinking)
        self._scores: deque[Logprobs] = deque()
        self._unscored = len(self._job.prompt) - 1 if self._job.prompt_logprobs else 0
        self._prompt_offsets = self._offsets()

    def begin(self) -> list[OutputDelta]:
        job = self._job
        if job.echo is None:
            return []
        first = self._logprob(job.prompt[0], None, next(self._prompt_offsets))
        return [
            OutputDelta(job.id, None, job.echo, logprobs=[first] if job.prompt_logprobs else None)
        ]

    def add_logprobs(self, scores: list[Logprobs]) -> list[OutputDelta]:
        """Those of the prompt go out at once; the others wait for their tokens."""
        tokens = self._job.prompt[len(self._job.prompt) - self._unscored :][: len(scores)]
        self._unscored -= len(tokens)
        self._scores.extend(scores[len(tokens) :])
        found = list(map(self._logprob, tokens, scores, self._prompt_offsets))
        return [OutputDelta(self._job.id, None, "", logprobs=found)] if found else []

    def push(self, token: int) -> OutputDelta:
        logprobs = None
        if self._scores:
            offset = len(self._job.echo or "") + self._stream.characters
            logprobs = [self._logprob(token, self._scores.popleft(), offset)]
        text = self._stream.push(token)
        delta = OutputDelta(self._job.id, token, text, self._stream.finish, logprobs)
        if self._reasoning:
            reasoning, text = self._reasoning.read(text, last=delta.finish is not None)
            delta = delta._replace(text=text, reasoning=reasoning)
        if self._calls:
            delta = self._with_calls(delta, self._calls)
        self.ended = delta.finish is not None
        return delta

    def end_without_tokens(self, embedding: bytes | None) -> OutputDelta:
        return OutputDelta(self._job.id, None, "", self._stream.end("length"), embedding=embedding)

    def _with_calls(self, delta: OutputDelta, reader: ToolCallParser) -> OutputDelta:
        (text, calls), finish = reader.read(delta.text), delta.finish
        if reader.full:
            finish = self._stream.end("tool_calls", early=True)
        elif finish:
            text += reader.rest(cut=finish.reason == "length")
            if reader.count and finish.reason == "stop":
                finish.reason = "tool_calls"
        return delta._replace(text=text, finish=finish, calls=calls or None)

    def _logprob(self, token: int, score: Logprobs | None, offset: int) -> Logprob:
        own, tokens, values = score or (None, [], [])
        shown = self._token_bytes.shown
        return Logprob(
            token,
            shown(token),
            own,
            [*zip(tokens, map(shown, tokens), values, strict=True)],
            offset,
        )

    def _offsets(self) -> Iterator[int]:
        """Find each prompt token in the echo, which may lack a BOS or a first space."""
        text, at, utf8 = self._job.echo or "", 0, Utf8Decoder("replace")
        for token in self._job.prompt:
            yield at
            word = utf8.decode(self._token_bytes.shown(token))
            at += next(len(each) for each in (word, word[1:], "") if text.startswith(each, at))
