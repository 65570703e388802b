"""Take a thinking model's reasoning out of the start of its reply, as it streams."""

from minivllm.tokenizer.incremental import partial_match_start
from minivllm.wire.messages import Thinking


class ReasoningParser:
    """The space round the reasoning is dropped, and token boundaries make no difference."""

    def __init__(self, thinking: Thinking, opener: str, closer: str) -> None:
        self._opener = opener
        self._closer = closer
        self._state = "opening" if thinking == "begun" else "undecided"
        self._held = ""

    def parse(self, text: str, last: bool) -> tuple[str, str]:
        """Return the reasoning and the content that are now certain. States only move down."""
        text, self._held = self._held + text, ""
        reasoning = ""
        if self._state == "undecided":
            start = text.lstrip()
            if start.startswith(self._opener):
                self._state = "opening"
                text = start.removeprefix(self._opener)
            elif self._opener.startswith(start) and not last:
                text, self._held = "", text
            else:
                self._state = "content"
        if self._state == "opening" and (text := text.lstrip()):
            self._state = "reasoning"
        if self._state == "reasoning":
            reasoning, tag, text = text.partition(self._closer)
            if tag:
                self._state = "closing"
            elif not last:
                reasoning, self._held = _split_uncertain(reasoning, self._closer)
        if self._state == "closing" and (text := text.lstrip()):
            self._state = "content"
        return reasoning.rstrip(), text


def _split_uncertain(reasoning: str, closer: str) -> tuple[str, str]:
    """Split off what may be the closing tag, and the space before it."""
    certain = reasoning[: partial_match_start(reasoning, [closer])].rstrip()
    return certain, reasoning[len(certain) :]
