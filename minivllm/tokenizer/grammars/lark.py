"""A grammar that is being written, and markers as its terminals."""

import json
import re
from collections.abc import Iterable, Mapping

from minivllm.tokenizer.parsers.markers import SLOT

ANY = "/(?s:.*)/"
_SLOTS = {"id": "/[A-Za-z0-9_-]{1,40}/", "index": "/[0-9]{1,3}/"}


class Lark:
    def __init__(self, tags: Mapping[str, int]) -> None:
        """`tags` are the markers' tokens that no regex matches, with their ids."""
        self._tags = tags
        names = map(re.escape, sorted(tags, key=len, reverse=True))
        self._splitter = re.compile(f"({'|'.join([*names, r'{(?:id|index)}'])})")
        self._names: dict[tuple[str, str], str] = {}

    def text(self, start: str) -> str:
        rules = (f"{name}{options}: {body}" for (body, options), name in self._names.items())
        return "\n".join([f"start: {start}", *rules])

    def rule(self, body: str, options: str = "", prefix: str = "r") -> str:
        return self._names.setdefault((body, options), f"{prefix}{len(self._names)}")

    def either(self, bodies: Iterable[str]) -> str:
        return self.rule(" | ".join(body or '""' for body in bodies))

    def marker(self, text: str) -> str:
        return " ".join(map(self._terminal, self._pieces(text)))

    def trigger(self, marker: str) -> str:
        """Return the start of a marker, past which text is not free: a token, or a word."""
        first = next(piece for piece in self._pieces(marker) if piece.strip())
        return first if first in self._tags else first.split()[0]

    def free_text(self, without: Iterable[str] = (), not_first: Iterable[str] = ()) -> str:
        """Return a terminal for text that has none of some strings, nor begins with others."""
        banned = [f"(?s:.*){_escaped(each)}" for each in without]
        banned += [rf"\s*{_escaped(each)}" for each in not_first]
        return self.rule(" & ~".join([ANY, *(f"/{each}(?s:.*)/" for each in banned)]), prefix="T")

    def up_to(self, marker: str, without: Iterable[str] = (), not_first: Iterable[str] = ()) -> str:
        """Return a rule for free text, and then a marker where its trigger first appears."""
        trigger = self.trigger(marker)
        others = [each for each in without if each != trigger]
        if trigger in self._tags:  # which the parsers would also find if it were spelt out
            lead = f"{self.free_text([*others, trigger], not_first)} {self.marker(trigger)}"
        else:
            lead = self.rule(
                f"{self.free_text(others, not_first)} {self.marker(trigger)}", "[lazy]"
            )
        return f"{lead} {self.marker(marker.partition(trigger)[2])}"

    def is_token(self, text: str) -> bool:
        return text in self._tags

    def _pieces(self, text: str) -> list[str]:
        return list(filter(None, self._splitter.split(text)))

    def _terminal(self, piece: str) -> str:
        if piece in self._tags:
            return f"<[{self._tags[piece]}]>"
        slot = SLOT.fullmatch(piece)
        return (
            _SLOTS[slot[1]] if slot and slot[1] in _SLOTS else json.dumps(piece, ensure_ascii=False)
        )


def _escaped(text: str) -> str:
    return "".join(each if each.isalnum() else f"\\x{{{ord(each):x}}}" for each in text)
