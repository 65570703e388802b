"""Take the tool calls out of a reply's content, as it streams, in whatever format was learnt."""

import json
from typing import Any

import regex

from minivllm.tokenizer.parsers import markers
from minivllm.tokenizer.parsers.base import ReplyParser
from minivllm.tokenizer.parsers.literals import as_json
from minivllm.tokenizer.parsers.pairs import PairsReader
from minivllm.tokenizer.parsers.scanner import Read
from minivllm.wire.messages import CallFormat, Calling, Markup

_BRACE = r"(?=\s*+\{)"
_MEMBER = regex.compile(r'\s*+,?\s*+"([^"\\]*)"\s*+:\s*+(?=\S)')
_USUAL_KEYS = ("arguments", "parameters")  # models mix these up


class ToolCallParser(ReplyParser):
    """It also drops the markers round content, so a reply with no tools may need one too."""

    def __init__(self, markup: Markup, calling: Calling | None) -> None:
        super().__init__(calling)
        self._markup = markup
        self._form = form = markup.calls if calling else None
        self._odd_names = markers.odd_names(calling.names if calling else [])
        self._first = _longest_first(form.first if form else [])
        self._anywhere = _longest_first(form.anywhere if form else [])

    def _read_reply(self) -> Read[None]:
        scanner = self._scanner
        while not self.full:
            if (yield from self._try_calls(self._first + self._anywhere)):
                continue
            if (
                yield from scanner.take(*map(markers.pattern, _longest_first(self._markup.openers)))
            ):
                yield from scanner.skip_space()
            if not (yield from self._read_content()):
                return

    def _read_content(self) -> Read[bool]:
        """Read content, and the calls or the closer that end it. False means the reply's end."""
        scanner = self._scanner
        closers = list(map(markers.pattern, self._markup.closers))
        patterns = [*map(self._start, self._anywhere), *closers]
        initials = "".join(
            (each.strip() or "{")[0] for each in self._anywhere + self._markup.closers
        )
        while True:
            found, space = yield from scanner.until(patterns, initials, self._add_content)
            if not found:
                self._add_content(space)
                return False
            if (yield from self._try_calls(self._anywhere)) or (yield from scanner.take(*closers)):
                return True
            self._add_content(space + scanner.text[scanner.at])
            scanner.at += 1

    def _start(self, marker: str) -> markers.Pattern:
        """Return the pattern of a start or of `between`, with as much of the call as is fixed."""
        assert self._form
        if self._form.layout == "object":  # a model may write a list where its template has none
            return markers.pattern(marker, r"(?P<list>\s*+\[)?+" * bool(marker.strip()) + _BRACE)
        then = _BRACE * (self._form.layout == "json")
        return markers.pattern(marker + self._form.head, then, self._odd_names)

    def _try_calls(self, starts: list[str]) -> Read[bool]:
        """Read a run of calls, or else go back and return False."""
        scanner = self._scanner
        if not (self._form and (found := (yield from scanner.peek(*map(self._start, starts))))):
            return False
        began = scanner.at
        scanner.may_go_back = True
        scanner.at += len(found[1][0])
        tagged = markers.is_tagged(starts[found[0]])
        if (yield from self._read_call(self._form, found[1], tagged)):
            yield from self._read_more_calls(self._form, bool(found[1].groupdict().get("list")))
            return True
        scanner.may_go_back = False
        if tagged and scanner.truncated and scanner.ran_out:
            scanner.at = len(scanner.text)
            return True
        scanner.at = began
        return False

    def _read_more_calls(self, form: CallFormat, in_list: bool) -> Read[None]:
        scanner = self._scanner
        assert self._calling
        self.full = not self._calling.parallel
        between = [","] if in_list else [] if form.between is None else [form.between]
        while not self.full and (found := (yield from scanner.take(*map(self._start, between)))):
            yield from self._read_call(form, found[1], tagged=True)
        for atom in ["]"] * in_list + markers.atoms(form.end) + [";"]:  # any may be left out
            yield from scanner.take(markers.pattern(atom))
        yield from scanner.skip_space()

    def _read_call(self, form: CallFormat, start: Any, tagged: bool) -> Read[bool]:
        if form.layout == "object":
            return (yield from self._read_object(form, tagged))
        if not self._is_call(name := start["name"], tagged):
            return False
        self._begin_call(name)
        if form.layout == "json":
            yield from self._scanner.skip_space()
            yield from self._scanner.literal(self._add_arguments)
        else:
            assert self._calling
            types = self._calling.types.get(name, {})
            yield from PairsReader(form, self._scanner, self._add_arguments).read(types)
        return True

    def _read_object(self, form: CallFormat, tagged: bool) -> Read[bool]:
        """The members may come in any order. The arguments stream if the name came before them."""
        scanner = self._scanner
        yield from scanner.take(markers.pattern("{"))
        members: dict[str, Any] = {}
        count = self.count
        while found := (yield from scanner.take(_MEMBER)):
            key = "arguments" if found[1][1] in (form.arguments_key, *_USUAL_KEYS) else found[1][1]
            if not (tagged or key in ("arguments", "type") or f'"{key}"' in form.head + form.tail):
                break
            name = members.get(form.name_key)
            streams = key == "arguments" and scanner.text[scanner.at] == "{" and self.count == count
            if streams and self._is_call(name, tagged):
                self._begin_call(str(name))
                yield from scanner.literal(self._add_arguments)
            else:
                pieces: list[str] = []
                yield from scanner.literal(pieces.append)
                members[key] = json.loads(as_json("".join(pieces), []))
        closed = not found and (yield from scanner.take(markers.pattern("}")))
        if self.count == count and closed:
            self._add_whole(members.get(form.name_key), members.get("arguments"), tagged)
        return self.count > count

    def _add_whole(self, name: Any, arguments: Any, tagged: bool) -> None:
        if self._is_call(name, tagged) and (tagged or arguments is not None):
            self._begin_call(name)
            is_text = isinstance(arguments, str)
            self._add_arguments(
                arguments if is_text else json.dumps(arguments or {}, ensure_ascii=False)
            )

    def _is_call(self, name: Any, tagged: bool) -> bool:
        """With no tag before it, only a tool's name tells a call from an answer."""
        assert self._calling
        return isinstance(name, str) and bool(name) and (tagged or name in self._calling.names)


def _longest_first(starts: list[str]) -> list[str]:
    return sorted(starts, key=lambda each: -len(each.strip()))
