"""Take a thinking model's reasoning out of the start of its reply, as it streams."""

from collections.abc import Callable

from minivllm.wire.messages import Thinking

THINK, END_THINK = "<think>", "</think>"


def thinking_after(prompt: str) -> Thinking:
    """For a prompt from a template that knows the tags. It may have written either one last."""
    tail = prompt.rstrip()
    return "begun" if tail.endswith(THINK) else "no" if tail.endswith(END_THINK) else "may"


class ReasoningParser:
    """The space round the reasoning is dropped. Where the tokens end makes no difference."""

    def __init__(self, thinking: Thinking) -> None:
        begun = thinking == "begun"
        self._state: Callable[[], tuple[str, str]] = self._opening if begun else self._undecided
        self._held = ""

    def read(self, text: str, last: bool) -> tuple[str, str]:
        """What is now certain: reasoning, and content."""
        self._held += text
        reasoning, content = self._state()
        if last and self._state == self._undecided:
            return "", self._held
        return reasoning + (self._held.rstrip() if last else ""), content

    def _undecided(self) -> tuple[str, str]:
        start = self._held.lstrip()
        if start.startswith(THINK):
            return self._enter(self._opening, start.removeprefix(THINK))
        return ("", "") if THINK.startswith(start) else self._enter(self._content, self._held)

    def _opening(self) -> tuple[str, str]:
        return self._after_space(self._reasoning)

    def _reasoning(self) -> tuple[str, str]:
        before, tag, after = self._held.partition(END_THINK)
        if tag:
            return before.rstrip(), self._enter(self._closing, after)[1]
        _, bracket, tail = before.rpartition("<")
        maybe_tag = bracket + tail if bracket and END_THINK.startswith(bracket + tail) else ""
        certain = before.removesuffix(maybe_tag).rstrip()
        self._held = before[len(certain) :]
        return certain, ""

    def _closing(self) -> tuple[str, str]:
        return self._after_space(self._content)

    def _content(self) -> tuple[str, str]:
        content, self._held = self._held, ""
        return "", content

    def _after_space(self, state: Callable[[], tuple[str, str]]) -> tuple[str, str]:
        self._held = self._held.lstrip()
        return self._enter(state, self._held) if self._held else ("", "")

    def _enter(self, state: Callable[[], tuple[str, str]], held: str) -> tuple[str, str]:
        self._state, self._held = state, held
        return state()
