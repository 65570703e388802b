"""What the tool-call formats share: a streaming parser for calls that are JSON objects."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from minivllm.wire.messages import Calling, CallPart

OPEN, CLOSE = "<tool_call>", "</tool_call>"  # also written for any template that cannot show calls
_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*\{'
)
_FIRST_KEY = re.compile(r'\{\s*"(?:name|type|arguments|parameters)"\s*:')


def lark_tag(tag: str, added_tokens: dict[str, int]) -> str:
    """Return a grammar's terminal for `tag`: its own token if it has one, or else its text."""
    return f"<[{added_tokens[tag]}]>" if tag in added_tokens else json.dumps(tag)


@dataclass
class _JsonNesting:
    depth: int = 0
    in_string: bool = False
    escaped: bool = False

    def feed(self, character: str) -> None:
        if self.escaped:
            self.escaped = False
        elif character == '"':
            self.in_string = not self.in_string
        elif self.in_string:
            self.escaped = character == "\\"
        else:
            self.depth += (character in "{[") - (character in "}]")


class ToolCallParser(ABC):
    """Each state is a method that takes one character, so token boundaries make no difference."""

    arguments_key: str
    tags: tuple[str, ...] = (OPEN, CLOSE)  # parsed even where they are special tokens

    def __init__(self, calling: Calling) -> None:
        self.count = 0
        self.full = False  # the only call that is allowed has been parsed
        self._calling = calling
        self._state: Callable[[str], None] = self._initial
        self._held = ""  # text that may turn out to be a call, or the space round one
        self._json_start = 0  # in `_held`
        self._nesting = _JsonNesting()
        self._content = ""
        self._parts: list[CallPart] = []

    @staticmethod
    @abstractmethod
    def matches(template: str) -> bool:
        """Return whether the chat template with this source writes calls in this format."""

    @staticmethod
    @abstractmethod
    def grammar_rules(parallel: bool, added_tokens: dict[str, int]) -> dict[str, str]:
        """Return Lark rules built on `call`: `calls`, and a `start` that allows free text too."""

    def parse(self, text: str) -> tuple[str, list[CallPart]]:
        """Return the content and the parts of calls that are now certain."""
        self._content, self._parts = "", []
        for character in text:
            if not self.full:
                self._state(character)
        return self._content, self._parts

    def flush(self, truncated: bool) -> str:
        """Return the text that is still held when the reply ends, unless it is a call's markup."""
        return "" if self._state == self._after_call else self._held

    def _is_call(self, name: str, has_arguments: bool) -> bool:
        return True

    def _initial(self, character: str) -> None:
        """The state at the start of a reply, and after a call and its separators."""
        self._text(character)

    def _text(self, character: str) -> None:
        self._content += character

    def _before_json(self, character: str) -> None:
        if character == "{":
            self._json_start = len(self._held)
            self._nesting = _JsonNesting()
            self._state = self._head
            self._head(character)
        elif character.isspace():
            self._held += character
        else:
            self._not_a_call()
            self._text(character)

    def _head(self, character: str) -> None:
        self._held += character
        self._nesting.feed(character)
        outside = not self._nesting.in_string
        if self._nesting.depth == 0:
            self._parse_whole(self._held[self._json_start :])
        elif outside and character == ":" and not _FIRST_KEY.match(self._held, self._json_start):
            self._not_a_call()
        elif outside and character == "{":
            head = _HEAD.fullmatch(self._held, self._json_start)
            if head and self._begin_call(head[1], "{", has_arguments=True):
                self._state = self._arguments

    def _arguments(self, character: str) -> None:
        if not self._parts:
            self._parts.append(CallPart(self.count - 1, None, ""))
        self._parts[-1].arguments += character
        self._nesting.feed(character)
        if self._nesting.depth == 1:
            self._state = self._tail

    def _tail(self, character: str) -> None:
        self._nesting.feed(character)
        if self._nesting.depth == 0:
            self._end_call()
        elif character == "<" and not self._nesting.in_string:  # the last brace was left out
            self._end_call()
            self._after_call(character)

    def _after_call(self, character: str) -> None:
        """Skip space and separators, until another call or more text begins."""
        held = (self._held + character) if self._held else character.strip()
        self._held = "" if held in (CLOSE, ";") else held
        if not any(tag.startswith(self._held) for tag in self.tags):
            self._held = ""
            self._state = self._initial
            for each in held:
                self._state(each)

    def _parse_whole(self, text: str) -> None:
        """Parse a call that could not be streamed: its name came last, or it has no arguments."""
        try:
            call = json.loads(text)
            name = call["name"]
            given = call.get("arguments", call.get("parameters", {}))
            arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
            (name + arguments).encode()  # the name must be text, and neither a lone surrogate
        except (ValueError, KeyError, TypeError, RecursionError):
            return self._not_a_call()
        if given is None:
            self._not_a_call()
        elif self._begin_call(name, arguments, "arguments" in call or "parameters" in call):
            self._end_call()

    def _begin_call(self, name: str, arguments: str, has_arguments: bool) -> bool:
        if not self._is_call(name, has_arguments):
            self._not_a_call()
            return False
        self._parts.append(CallPart(self.count, name, arguments))
        self.count += 1
        self._held = ""
        return True

    def _end_call(self) -> None:
        self._state = self._after_call
        self.full = not self._calling.parallel

    def _not_a_call(self) -> None:
        self._state = self._text
        self._release(len(self._held))

    def _release(self, count: int) -> None:
        self._content += self._held[:count]
        self._held = self._held[count:]
