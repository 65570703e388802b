"""Pick tool calls out of a reply as it streams.

Hermes and Qwen write `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, anywhere. Llama 3
writes a bare `{"name": ..., "parameters": {...}}` in place of a reply. Each state takes a character
at a time, so the result does not depend on where the tokens end.
"""

import json
import re
from collections.abc import Callable

from minivllm.wire.messages import Calling, CallPart

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*\{'
)
_FIRST_KEY = re.compile(r'\{\s*"(?:name|type|arguments|parameters)"\s*:')


class _Nesting:
    """How deep inside JSON the text so far is."""

    def __init__(self) -> None:
        self.depth, self.in_string, self._escaped = 0, False, False

    def take(self, character: str) -> None:
        if self._escaped:
            self._escaped = False
        elif character == '"':
            self.in_string = not self.in_string
        elif self.in_string:
            self._escaped = character == "\\"
        else:
            self.depth += (character in "{[") - (character in "}]")


class ToolCallParser:
    def __init__(self, calling: Calling) -> None:
        self.count = 0
        self.full = False  # it has read the only call that is allowed
        self._calling, self._tagged = calling, calling.style == "hermes"
        self._state: Callable[[str], None] = self._text if self._tagged else self._before
        self._held = ""  # what may turn out to be a call, or the space round one
        self._start = 0  # where in that the call's JSON begins
        self._nesting = _Nesting()
        self._content, self._parts = "", list[CallPart]()

    def read(self, text: str) -> tuple[str, list[CallPart]]:
        """The part of the reply that is now certain: its content, and its calls."""
        for character in text:
            if not self.full:
                self._state(character)
        content, parts, self._content, self._parts = self._content, self._parts, "", []
        return content, parts

    def rest(self, cut: bool) -> str:
        """What is still held when the reply ends, unless it is the markup of a call."""
        begun = self._tagged and cut and self._state in (self._before, self._head)
        return "" if begun or self._state == self._after else self._held

    def _text(self, character: str) -> None:
        self._held += character
        if self._tagged and self._held.endswith(OPEN):
            self._state = self._before
        elif not (self._tagged and OPEN.startswith(self._held.lstrip())):
            keep = len(self._held[:-1].rstrip()) if character == "<" else len(self._held)
            self._release(len(self._held[:keep].rstrip()) if self._tagged else len(self._held))

    def _before(self, character: str) -> None:
        if character == "{":
            self._state, self._start, self._nesting = self._head, len(self._held), _Nesting()
            self._head(character)
        elif character.isspace():
            self._held += character
        else:
            self._not_a_call()
            self._text(character)

    def _head(self, character: str) -> None:
        self._held += character
        self._nesting.take(character)
        depth, outside = self._nesting.depth, not self._nesting.in_string
        if depth == 0:
            self._whole(self._held[self._start :])
        elif outside and character == ":" and not _FIRST_KEY.match(self._held, self._start):
            self._not_a_call()
        elif outside and character == "{":
            head = _HEAD.fullmatch(self._held, self._start)
            if head and self._begin(head[1], "{"):
                self._state = self._arguments

    def _whole(self, text: str) -> None:
        """A call that could not be streamed, since its name came last or it has no arguments."""
        try:
            call = json.loads(text)
            name = call["name"]
            absent = dict[str, str]() if self._tagged else None  # bare, it may be an answer
            if (given := call.get("arguments", call.get("parameters", absent))) is None:
                raise KeyError
            arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
            (name + arguments).encode()
        except (ValueError, KeyError, TypeError, RecursionError):
            return self._not_a_call()
        if self._begin(name, arguments):
            self._end()

    def _begin(self, name: str, arguments: str) -> bool:
        if not self._tagged and name not in self._calling.names:  # JSON that is the answer
            self._not_a_call()
            return False
        self._parts.append(CallPart(self.count, name, arguments))
        self.count, self._held = self.count + 1, ""
        return True

    def _arguments(self, character: str) -> None:
        if not self._parts:
            self._parts.append(CallPart(self.count - 1, None, ""))
        self._parts[-1].arguments += character
        self._nesting.take(character)
        if self._nesting.depth == 1:
            self._state = self._tail

    def _tail(self, character: str) -> None:
        self._nesting.take(character)
        if self._nesting.depth == 0:
            self._end()
        elif character == "<" and not self._nesting.in_string:  # the last brace was left out
            self._end()
            self._after(character)

    def _end(self) -> None:
        self._state, self.full = self._after, not self._calling.parallel

    def _after(self, character: str) -> None:
        """Pass over space and separators, until another call or more text begins."""
        held = self._held + character if self._held or not character.isspace() else ""
        self._held = "" if held in (CLOSE, ";") else held
        if self._tagged and held == OPEN:
            self._state = self._before
        elif not CLOSE.startswith(self._held) and not OPEN.startswith(self._held):
            self._held, self._state = "", self._text if self._tagged else self._before
            for each in held:
                self._state(each)

    def _not_a_call(self) -> None:
        self._state = self._text
        self._release(len(self._held))

    def _release(self, count: int) -> None:
        self._content, self._held = self._content + self._held[:count], self._held[count:]
