"""Harmony, gpt-oss's format: a reply is a run of messages, each with a channel or a recipient."""

import re

import regex

from minivllm.tokenizer.parsers.base import ReplyParser
from minivllm.tokenizer.parsers.markers import pattern
from minivllm.tokenizer.parsers.scanner import Read

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
TAGS = [START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN]
_HEADER = regex.compile(r"\s*+(?:<\|start\|>|<\|channel\|>|to=)")
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")


def is_harmony(reply: str) -> bool:
    """`reply` is a plain answer, as the model's template writes it."""
    return f"{CHANNEL}final{MESSAGE}" in reply


class HarmonyParser(ReplyParser):
    def _read_reply(self) -> Read[None]:
        scanner = self._scanner
        while not self.full and (yield from scanner.next_character()):
            header: list[str] = []
            if (yield from scanner.peek(_HEADER)):  # a message that is continued has none
                yield from scanner.until([pattern(MESSAGE)], "<", header.append)
                if not (yield from scanner.skip(MESSAGE)):
                    return
            yield from self._read_message("".join(header))

    def _read_message(self, header: str) -> Read[None]:
        recipient = _RECIPIENT.search(header) if self._calling else None
        emit = self._add_reasoning if f"{CHANNEL}analysis" in header else self._add_content
        if recipient:
            self._begin_call(recipient[1])
            emit = self._add_arguments
        ends = list(map(pattern, (END, CALL, RETURN)))
        found, space = yield from self._scanner.until(ends, "<", emit)
        if found:
            yield from self._scanner.take(*ends)
        elif emit == self._add_content:
            emit(space)
        if found and recipient and self._calling:  # a checkpoint may not list CALL as an end token
            self.full = found[1][0] == CALL or not self._calling.parallel
