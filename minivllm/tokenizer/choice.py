"""One job's pieces: its echoed prompt, then each token's text, reasoning, logprobs and calls."""

from collections import deque
from collections.abc import Iterator

from minivllm.tokenizer.reasoning import ReasoningReader
from minivllm.tokenizer.spelling import Spelling
from minivllm.tokenizer.text_stream import TextStream, Utf8Decoder
from minivllm.tokenizer.tool_calls import CallReader
from minivllm.wire.messages import Started
from minivllm.wire.parts import Logprob, Piece, Score


class ChoiceWriter:
    def __init__(self, started: Started, spelling: Spelling) -> None:
        self.ended = False
        self._job, self._spelling = started.job, spelling
        self._stream = TextStream(started, spelling)
        self._calls = CallReader(self._job.calling) if self._job.calling else None
        thinking = self._job.thinking
        self._reasoning = None if thinking == "no" else ReasoningReader(thinking)
        self._scores: deque[Score] = deque()
        self._unscored = len(self._job.prompt) - 1 if self._job.scores_prompt else 0
        self._prompt_offsets = self._offsets()

    def begin(self) -> list[Piece]:
        job = self._job
        if job.echo is None:
            return []
        first = self._logprob(job.prompt[0], None, next(self._prompt_offsets))
        return [Piece(job.id, None, job.echo, logprobs=[first] if job.scores_prompt else None)]

    def add_scores(self, scores: list[Score]) -> list[Piece]:
        """Those of the prompt go out at once; the others wait for their tokens."""
        tokens = self._job.prompt[len(self._job.prompt) - self._unscored :][: len(scores)]
        self._unscored -= len(tokens)
        self._scores.extend(scores[len(tokens) :])
        found = list(map(self._logprob, tokens, scores, self._prompt_offsets))
        return [Piece(self._job.id, None, "", logprobs=found)] if found else []

    def push(self, token: int) -> Piece:
        logprobs = None
        if self._scores:
            offset = len(self._job.echo or "") + self._stream.characters
            logprobs = [self._logprob(token, self._scores.popleft(), offset)]
        text = self._stream.push(token)
        piece = Piece(self._job.id, token, text, self._stream.ending, logprobs)
        if self._reasoning:
            reasoning, text = self._reasoning.read(text, last=piece.ending is not None)
            piece = piece._replace(text=text, reasoning=reasoning)
        if self._calls:
            piece = self._with_calls(piece, self._calls)
        self.ended = piece.ending is not None
        return piece

    def end_without_tokens(self, embedding: bytes | None) -> Piece:
        return Piece(self._job.id, None, "", self._stream.end("length"), embedding=embedding)

    def _with_calls(self, piece: Piece, reader: CallReader) -> Piece:
        (text, calls), ending = reader.read(piece.text), piece.ending
        if reader.full:
            ending = self._stream.end("tool_calls", early=True)
        elif ending:
            text += reader.rest(cut=ending.reason == "length")
            if reader.count and ending.reason == "stop":
                ending.reason = "tool_calls"
        return piece._replace(text=text, ending=ending, calls=calls or None)

    def _logprob(self, token: int, score: Score | None, offset: int) -> Logprob:
        own, tokens, values = score or (None, [], [])
        shown = self._spelling.shown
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
            word = utf8.decode(self._spelling.shown(token))
            at += next(len(each) for each in (word, word[1:], "") if text.startswith(each, at))
