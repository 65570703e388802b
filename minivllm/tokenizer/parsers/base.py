"""What the parsers of content and calls share: a coroutine that is fed a reply's text."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from minivllm.tokenizer.parsers.scanner import Read, Scanner
from minivllm.wire.messages import Calling, CallPart


class Parsed(NamedTuple):
    reasoning: str
    content: str
    calls: list[CallPart]


class ReplyParser(ABC):
    def __init__(self, calling: Calling | None) -> None:
        self.count = 0  # of the calls that have begun
        self.full = False  # the last call that is allowed has been parsed
        self._calling = calling
        self._scanner = Scanner()
        self._reasoning = self._content = ""
        self._parts: list[CallPart] = []
        self._reader = self._read_reply()

    def parse(self, text: str, last: bool = False, truncated: bool = False) -> Parsed:
        """Return what is now certain. Markup that the token limit has `truncated` is dropped."""
        self._reasoning = self._content = ""
        self._parts = []
        self._scanner.feed(text, last, truncated)
        next(self._reader, None)
        return Parsed(self._reasoning, self._content, self._parts)

    @abstractmethod
    def _read_reply(self) -> Read[None]: ...

    def _add_reasoning(self, text: str) -> None:
        self._reasoning += text

    def _add_content(self, text: str) -> None:
        self._content += text

    def _begin_call(self, name: str) -> None:
        self._scanner.may_go_back = False
        self._parts.append(CallPart(self.count, name, ""))
        self.count += 1

    def _add_arguments(self, text: str) -> None:
        if not self._parts:
            self._parts.append(CallPart(self.count - 1, None, ""))
        self._parts[-1].arguments += text
