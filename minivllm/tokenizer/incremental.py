"""One reply's tokens as text, released as soon as it is certain."""

import codecs

from minivllm.tokenizer.parsers.reasoning import END_THINK, THINK
from minivllm.tokenizer.parsers.tool_calls import CLOSE, OPEN
from minivllm.tokenizer.token_bytes import TokenBytes
from minivllm.wire.messages import FinishInfo, FinishReason, Started

Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class IncrementalDetokenizer:
    def __init__(self, started: Started, token_bytes: TokenBytes) -> None:
        self.finish: FinishInfo | None = None
        self._job, self._cached, self._token_bytes = (
            started.request,
            started.cached_tokens,
            token_bytes,
        )
        self.characters = 0  # so far, those that are held included
        self._tags = (OPEN, CLOSE) * bool(self._job.calling)
        self._tags += (THINK, END_THINK) * (self._job.thinking != "no")
        self._count = 0
        self._simple = False  # whether whole characters can go straight out
        self._held = ""  # text that may turn out to begin a stop string
        self._at_start = not any(map(token_bytes.within, self._job.prompt))
        self._utf8 = Utf8Decoder("replace")
        # A prompt of ids may end inside a character, which the reply then completes.
        self._utf8.decode(b"".join(map(token_bytes.within, self._job.prompt[-3:])))

    def push(self, token: int) -> str:
        """The text that this token releases. Sets `finish` if it is the last."""
        self._count += 1
        reason: FinishReason | None = None
        if token in self._job.end_tokens:
            reason = "stop"
        elif self._count >= self._job.max_tokens:
            reason = "length"
        elif self._simple and (text := self._token_bytes.whole(token)):
            self.characters += len(text)
            return text
        spelled = b"" if reason == "stop" else self._spell(token)
        text = self._held + self._utf8.decode(spelled, final=reason is not None)
        self.characters += len(text) - len(self._held)
        self._simple = not (self._job.stop or self._at_start or self._utf8.getstate()[0])

        if not (reason or self._job.stop):
            return text
        if (stop := self._find_stop(text)) is not None:
            text, reason = text[:stop], "stop_sequence"
        if reason:
            self.finish = self.end(reason, early=reason == "stop_sequence")
            return text
        certain = self._possible_stop(text)
        self._held = text[certain:]
        return text[:certain]

    def end(self, reason: FinishReason, early: bool = False) -> FinishInfo:
        job = self._job
        return FinishInfo(
            reason, len(job.prompt), self._count, self._cached, job.dropped_messages, early
        )

    def _spell(self, token: int) -> bytes:
        spelled = self._token_bytes.within(token)
        if not spelled:  # the tags that we read may be special tokens
            shown = self._token_bytes.shown(token)
            return shown if shown.decode() in self._tags else b""
        if self._at_start:
            self._at_start = False
            return self._token_bytes.at_start(token)
        return spelled

    def _find_stop(self, text: str) -> int | None:
        return min((at for stop in self._job.stop if (at := text.find(stop)) >= 0), default=None)

    def _possible_stop(self, text: str) -> int:
        """Where the longest ending of `text` that begins a stop string starts."""
        earliest = len(text)
        for stop in self._job.stop:
            at = text.find(stop[0])
            while 0 <= at < earliest and not stop.startswith(text[at:]):
                at = text.find(stop[0], at + 1)
            if at >= 0:
                earliest = min(earliest, at)
        return earliest
