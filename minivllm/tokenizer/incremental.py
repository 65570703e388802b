"""One reply's tokens as text, released as soon as it is certain."""

import codecs

from minivllm.tokenizer.token_bytes import TokenBytes
from minivllm.wire.messages import FinishInfo, FinishReason, Started

Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class IncrementalDetokenizer:
    def __init__(self, started: Started, token_bytes: TokenBytes) -> None:
        self.finish: FinishInfo | None = None
        self.characters = 0  # decoded so far, held text included
        self._request = request = started.request
        self._cached = started.cached_tokens
        self._token_bytes = token_bytes
        self._tags = request.markup.tags if request.markup else []
        self._count = 0
        self._fast_path = False  # whether whole characters can go straight out
        self._held = ""  # text that may turn out to begin a stop string
        self._at_start = not any(map(token_bytes.within, request.prompt))
        self._utf8 = Utf8Decoder("replace")
        # A prompt of ids may end inside a character, which the reply then completes.
        self._utf8.decode(b"".join(map(token_bytes.within, request.prompt[-3:])))

    def push(self, token: int) -> str:
        """Return the text that this token releases, and set `finish` if the token is the last."""
        self._count += 1
        reason: FinishReason | None = None
        if token in self._request.end_tokens:
            reason = "stop"
        elif self._count >= self._request.max_tokens:
            reason = "length"
        elif self._fast_path and (text := self._token_bytes.text(token)):
            self.characters += len(text)
            return text
        data = b"" if reason == "stop" else self._bytes_of(token)
        text = self._held + self._utf8.decode(data, final=reason is not None)
        self.characters += len(text) - len(self._held)
        stops = self._request.stop
        self._fast_path = not (stops or self._at_start or self._utf8.getstate()[0])

        if not (reason or stops):
            return text
        if found := [(at, stop) for stop in stops if (at := text.find(stop)) >= 0]:
            at, stop = min(found)
            self.end("stop_sequence", early=True).stop = stop
            return text[: at + len(stop) * self._request.include_stop]
        if reason:
            self.end(reason)
            return text
        certain = partial_match_start(text, stops)
        self._held = text[certain:]
        return text[:certain]

    def end(self, reason: FinishReason, early: bool = False) -> FinishInfo:
        request = self._request
        self.finish = FinishInfo(
            reason, len(request.prompt), self._count, self._cached, request.dropped_messages, early
        )
        return self.finish

    def _bytes_of(self, token: int) -> bytes:
        data = self._token_bytes.within(token)
        if not data:  # the parsers' tags may be special tokens
            name = self._token_bytes.display(token)
            shown = name.decode() in self._tags or not self._request.skip_special_tokens
            return name if shown else b""
        if self._at_start:
            self._at_start = False
            return self._token_bytes.at_start(token)
        return data


def partial_match_start(text: str, stops: list[str]) -> int:
    """Return the start of the longest suffix of `text` that is a prefix of a stop string."""
    earliest = len(text)
    for stop in stops:
        at = text.find(stop[0])
        while 0 <= at < earliest and not stop.startswith(text[at:]):
            at = text.find(stop[0], at + 1)
        if at >= 0:
            earliest = min(earliest, at)
    return earliest
