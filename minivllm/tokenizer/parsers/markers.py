"""Compare, fill in and match markers. `wire/messages/markup.py` says what a marker is."""

import functools
import itertools
import re
from typing import Any

import regex

SLOT = re.compile(r"\{(name|id|index|key)\}")
TAG = re.compile(r'<\|[^<>\s]*\|>|<[^<>\s"={}]+>|\[/?[A-Z][A-Z_ ]+\]')
_ATOM = re.compile(rf"{TAG.pattern}|\{{(?:name|id|index|key)\}}|\w+|\s+|.", re.DOTALL)
_WORD = r"[\w.:/-]"  # of a name or an id
_SLOTS = {"name": f"{_WORD}{{1,128}}", "id": f"{_WORD}{{1,128}}", "index": r"\d{1,4}"}
_BARE_KEY = r"[\w.$@-]{1,128}"
_ENCLOSED_KEY = r'[^<>"\n/][^<>"\n]{0,127}'

Pattern = Any  # of `regex`, which unlike `re` can tell that more text might still match


def atoms(marker: str) -> list[str]:
    """Split a marker into tags, slots, words, runs of space and other characters."""
    return _ATOM.findall(marker)


def common_prefix(*markers: str) -> str:
    columns = zip(*map(atoms, markers), strict=False)
    return "".join(same[0] for same in itertools.takewhile(lambda c: len(set(c)) == 1, columns))


def after_common_prefix(marker: str, other: str) -> str:
    """Return what is left of `marker` once it parts from `other`, whatever the space in either."""
    at = 0
    for atom in filter(str.strip, atoms(other)):
        found = _ATOM.match(marker, len(marker) - len(marker[at:].lstrip()))
        if not found or found[0] != atom:
            break
        at = found.end()
    return marker[at:]


def is_tagged(marker: str) -> bool:
    """Whether a marker begins as no prose does, so that it can be looked for within content."""
    return bool(re.match(r"\s*(<|\[/?[A-Z_]{2}|\]<)", marker))


def fill(marker: str, **slots: str) -> str:
    return SLOT.sub(lambda slot: slots.get(slot[1], slot[0]), marker)


@functools.lru_cache(1024)
def pattern(marker: str, then: str = "", names: tuple[str, ...] = ()) -> Pattern:
    """Compile a marker, in which space is free, and a regex to follow it. `names` are odd ones.

    More text never changes a match, so a stream may be cut anywhere.
    """
    listed = "".join(f"{re.escape(name)}|" for name in names)
    return regex.compile(source(marker).replace("(?P<name>", f"(?P<name>{listed}") + then)


def odd_names(names: list[str]) -> tuple[str, ...]:
    """Return the tools' names that the slot {name} would not match, the longest first."""
    odd = (name for name in names if not re.fullmatch(_SLOTS["name"], name))
    return tuple(sorted(odd, key=len, reverse=True))


def source(marker: str) -> str:
    words = list(filter(str.strip, atoms(marker)))
    return "".join(map(_atom_source, words, [*words[1:], ""]))


def _atom_source(atom: str, following: str) -> str:
    if not (slot := SLOT.fullmatch(atom)):
        return r"\s*+" + re.escape(atom)
    key = _ENCLOSED_KEY if following.startswith(("<", ">", '"')) else _BARE_KEY
    end = "" if following else f"(?!{_WORD})(?=(?s:.))"
    return rf"\s*+(?P<{slot[1]}>{_SLOTS.get(slot[1], key)}){end}"
