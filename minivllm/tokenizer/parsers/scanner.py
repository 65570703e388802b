"""Read text that is still arriving. A method yields while it needs more, and then returns."""

import functools
import re
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

from minivllm.tokenizer.parsers.markers import TAG, Pattern

T = TypeVar("T")
Read = Generator[None, None, T]
Emit = Callable[[str], None]
Found = tuple[int, Any] | None  # which of the patterns matched, and its match


class Scanner:
    """No result depends on where the text was cut into pieces."""

    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.ended = self.truncated = False
        self.ran_out = False  # a read wanted more than the whole text
        self.may_go_back = False  # so the text before `at` is kept

    def feed(self, text: str, last: bool, truncated: bool) -> None:
        if not self.may_go_back:
            self.text, self.at = self.text[self.at :], 0
        self.text += text
        self.ended = last
        self.truncated = truncated

    def next_character(self) -> Read[str]:
        """Return the next character without taking it, or "" at the end."""
        while self.at == len(self.text) and not self.ended:
            yield
        self.ran_out |= self.at == len(self.text)
        return self.text[self.at : self.at + 1]

    def peek(self, *patterns: Pattern) -> Read[Found]:
        """Return the first of the patterns that matches here."""
        cut_markup = False
        for index, pattern in enumerate(patterns):
            while (match := pattern.match(self.text, self.at, partial=True)) and match.partial:
                if self.ended:
                    self.ran_out = True
                    cut_markup |= self.truncated and bool(TAG.match(match[0].lstrip()))
                    break
                yield
            if match and not match.partial:
                return index, match
        if cut_markup:
            self.at = len(self.text)
        return None

    def take(self, *patterns: Pattern) -> Read[Found]:
        if found := (yield from self.peek(*patterns)):
            self.at += len(found[1][0])
        return found

    def skip(self, text: str) -> Read[bool]:
        """Take exactly this text, if it comes next."""
        while not self.ended and len(rest := self.text[self.at :]) < len(text):
            if not text.startswith(rest):
                return False
            yield
        if found := self.text.startswith(text, self.at):
            self.at += len(text)
        return found

    def skip_space(self) -> Read[None]:
        while (yield from self.next_character()).isspace():
            self.at += 1

    def until(
        self, patterns: Sequence[Pattern], initials: str, emit: Emit
    ) -> Read[tuple[Found, str]]:
        """Emit text up to a pattern, each of which begins with one of the `initials`.

        The pattern is not taken. It is returned with the space before it, which is not emitted.
        """
        space = ""
        while character := (yield from self.next_character()):
            if character in initials and (found := (yield from self.peek(*patterns))):
                return found, space
            if not (run := _run_without(initials).match(self.text, self.at)):
                break
            self.at = run.end()
            if certain := run[0].rstrip():
                emit(space + certain)
                space = ""
            space += run[0][len(certain) :]
        return None, space

    def literal(self, emit: Emit, quote: str = "") -> Read[None]:
        """Emit one value, in JSON or in Python. `quote` is a tag that may also enclose strings."""
        depth = 0
        while character := (yield from self.next_character()):
            if quote and (yield from self.skip(quote)):
                yield from self._quoted(quote, emit, escapes=False)
            elif character in "\"'":
                self.at += 1
                yield from self._quoted(character, emit, escapes=True)
            elif character == "<" or (not depth and (character in ",)]}" or character.isspace())):
                return  # a tag ends even a value that lacks a bracket
            else:
                self.at += 1
                emit(character)
                depth += (character in "([{") - (character in ")]}")
                if character not in ")]}":
                    continue
            if not depth:
                return

    def _quoted(self, quote: str, emit: Emit, escapes: bool) -> Read[None]:
        emit(quote)
        escaped = False
        while character := (yield from self.next_character()):
            if character == quote[0] and not escaped and (yield from self.skip(quote)):
                return emit(quote)
            self.at += 1
            emit(character)
            escaped = escapes and character == "\\" and not escaped


@functools.cache
def _run_without(initials: str) -> re.Pattern[str]:
    return re.compile(f".[^{re.escape(initials)}]*" if initials else ".+", re.DOTALL)
