"""Give a template its content in the form that it takes: as text, or as a list of parts."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

from minivllm.api.checks import invalid
from minivllm.errors import RequestError
from minivllm.tokenizer.chat.rewrites import Turns
from minivllm.tokenizer.chat.template import ChatTemplate, Json

_PROBE = "zqtextz"


class PartsWriter:
    """Puts the model's `placeholder` before each image's mark, by the template if that can."""

    def __init__(self, template: ChatTemplate, placeholder: str) -> None:
        self._template = template
        self._placeholder = placeholder
        parts = [{"type": "image"}, _text(_PROBE)]
        self._takes_parts = bool(placeholder) and placeholder in self._attempt(parts)
        # Some of SmolVLM's templates drop content that is not a list.
        self._needs_parts = self._takes_parts and _PROBE not in self._attempt(_PROBE)

    def render(self, turns: Turns, marks: Sequence[str] = (), /, **variables: Any) -> str:
        if not (marks or self._needs_parts):
            return self._template.render(turns, **variables)
        pattern = re.compile(f"({'|'.join(marks) or '(?!)'})")
        text = self._template.render([self._shown(turn, pattern) for turn in turns], **variables)
        given = {mark for turn in turns for mark in pattern.findall(turn["content"] or "")}
        if not all(mark in text for mark in given):
            raise invalid("messages", "the model's chat template drops a message with an image")
        return text

    def _shown(self, turn: Json, marks: re.Pattern[str]) -> Json:
        if not turn["content"]:
            return turn
        pieces = marks.split(turn["content"])  # texts, with a mark between each two
        # A template may write a tool's result as it is, list or not.
        has_parts = self._takes_parts and turn["role"] == "user" and len(pieces) > 1
        if not (has_parts or self._needs_parts):
            return turn | {
                "content": marks.sub(lambda at: self._placeholder + at[0], turn["content"])
            }
        parts: list[Json] = []
        for index, piece in enumerate(pieces):
            parts += [{"type": "image"}] * (index % 2) + [_text(piece)] * bool(piece)
        return turn | {"content": parts}

    def _attempt(self, content: str | list[Json]) -> str:
        with contextlib.suppress(RequestError):
            return self._template.render([{"role": "user", "content": content}])
        return ""


def _text(text: str) -> Json:
    return {"type": "text", "text": text}
