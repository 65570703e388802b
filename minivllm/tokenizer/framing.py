"""Where a tokenizer puts its special tokens around a text or a pair, and how a pair is cut."""

from dataclasses import dataclass, field

from tokenizers import Tokenizer


@dataclass(frozen=True)
class Framing:
    """The ids before, between and after the texts. The default has none."""

    before: list[int] = field(default_factory=list)
    between: list[int] = field(default_factory=list)
    after: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, tokenizer: Tokenizer, pair: bool) -> "Framing":
        """Learn it from an example, so that texts can be tokenized and cut one by one."""
        example = tokenizer.encode("a", "a" if pair else None)
        parts: list[list[int]] = [[], [], []]
        part = 0
        for token, text in zip(example.ids, example.sequence_ids, strict=True):
            if text is None:
                parts[part].append(token)
            else:
                part = 1 + text if pair else 2
        return cls(*parts)

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)

    def around(self, first: list[int], second: list[int]) -> list[int]:
        return [*self.before, *first, *self.between, *second, *self.after]


def share_room(first: int, second: int, room: int) -> tuple[int, int]:
    """Return the lengths that two texts keep. As in transformers, the longer is cut first."""
    if first > second:
        kept = min(second, room // 2)
        return min(first, room - kept), kept
    kept = min(first, room // 2)
    return kept, min(second, room - kept)


def cut(tokens: list[int], length: int, left: bool) -> list[int]:
    return tokens[max(0, len(tokens) - length) :] if left else tokens[:length]
