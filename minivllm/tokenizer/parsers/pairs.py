"""Read arguments that each have markers of their own, such as XML tags, and write them as JSON."""

import json

from minivllm.tokenizer.parsers import markers
from minivllm.tokenizer.parsers.literals import ANY_TYPE, as_json
from minivllm.tokenizer.parsers.scanner import Emit, Read, Scanner
from minivllm.wire.messages import CallFormat, ValueFormat


class PairsReader:
    def __init__(self, form: CallFormat, scanner: Scanner, emit: Emit) -> None:
        self._form = form
        self._scanner = scanner
        self._emit = emit
        self._values = sorted(form.values, key=lambda value: -len(value.opener))

    def read(self, types: dict[str, list[str]]) -> Read[None]:
        lead, separator = self._form.first_key, "{"
        while found := (yield from self._scanner.take(*self._entries(lead))):
            key = found[1]["key"].strip()
            self._emit(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            if not (yield from self._value(self._values[found[0]], key, types.get(key, ANY_TYPE))):
                return
            lead, separator = self._form.next_key, ", "
        if not (self._scanner.truncated and self._scanner.at == len(self._scanner.text)):
            self._emit("{}" if separator == "{" else "}")

    def _entries(self, lead: str) -> list[markers.Pattern]:
        return [markers.pattern(f"{lead}{{key}}{value.opener}") for value in self._values]

    def _value(self, value: ValueFormat, key: str, types: list[str]) -> Read[bool]:
        """Read a value and its closer. Return False if the token limit cut it."""
        scanner = self._scanner
        closer = markers.fill(value.closer, key=key)
        yield from scanner.skip(value.opener[len(value.opener.rstrip()) :])
        if len(value.types) == 1 or "string" not in value.types:  # the markers give the type
            types = value.types
        if types == ["string"]:
            self._emit('"')
            whole = yield from self._raw(closer, lambda text: self._emit(_escaped(text)))
            self._emit('"' * whole)
            return whole
        pieces: list[str] = []
        if "string" not in types:
            yield from scanner.skip_space()
            if not closer.strip() or (yield from scanner.next_character()) in "\"'[{":
                yield from scanner.literal(pieces.append, self._form.quote)
        if whole := not closer.strip() or (yield from self._raw(closer, pieces.append)):
            self._emit(as_json("".join(pieces), types, self._form.quote))
        return whole

    def _raw(self, closer: str, emit: Emit) -> Read[bool]:
        """Emit text up to a closer. Only what follows tells one from the same text in a value."""
        scanner, form = self._scanner, self._form
        ends = [
            atom
            for each in (form.between, form.end)
            for atom in markers.atoms((each or "").strip())[:1]
        ]
        ends += markers.TAG.findall(form.end)[-1:]  # a model may leave out the tags before it
        following = [f"{form.next_key}{{key}}{value.opener}" for value in self._values] + ends
        patterns = [markers.pattern(closer + each) for each in following]
        initial = closer.strip()[0]
        found, space = yield from scanner.until([*patterns, _Last(closer, scanner)], initial, emit)
        emit(space.removesuffix(closer.partition(initial)[0]))
        yield from scanner.take(markers.pattern(closer))
        return bool(found) or not scanner.truncated


class _Last:
    """A pattern for a marker with which the reply ends."""

    def __init__(self, marker: str, scanner: Scanner) -> None:
        self._marker = marker
        self._scanner = scanner

    def match(self, text: str, at: int, partial: bool) -> object:
        rest = r"\s*+\Z" if self._scanner.ended else r"\s*+\s"  # the second is always partial
        return markers.pattern(self._marker, rest).match(text, at, partial=partial)


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
