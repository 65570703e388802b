"""For property tests of parsers: damage a sound input, and bound what reading it may take."""

import contextlib
import copy
import signal
import tracemalloc

from hypothesis import settings
from hypothesis import strategies as st

QUICK = settings(max_examples=settings().max_examples // 4)
EDGES = [0, 1, -1, 2, 255, 2**31, 2**32 - 1, 2**63, 2**64 - 1, 10**30, 0.5, -0.0, 1e308]
WORDS = ["", " ", "a", "\0", "\ud800", "{}", "[", "auto", "text", "function", "tool", "user", "#"]
SCALARS = st.sampled_from([None, True, False, *EDGES, *WORDS]) | st.text(max_size=6)
JSON = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner),
    max_leaves=5,
)


def _places(value):
    keys = (
        range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ()
    )
    return [place for key in keys for place in [(value, key), *_places(value[key])]]


@st.composite
def edited(draw, sound, names=("a",)):
    """A JSON value with a few parts replaced, removed or moved, or with fields of these names."""
    value = copy.deepcopy(sound)
    for _ in range(draw(st.integers(1, 3))):
        if not (places := _places(value)):
            break
        (owner, key), (other, other_key) = (
            places[draw(st.integers(0, len(places) - 1))] for _ in "ab"
        )
        new = draw(JSON) if draw(st.booleans()) else copy.deepcopy(other[other_key])
        match draw(st.sampled_from(["replace", "remove", "add"])):
            case "replace":
                owner[key] = new
            case "remove":
                del owner[key]
            case _:
                (owner if isinstance(owner, dict) else value)[draw(st.sampled_from(names))] = new
    return value


@st.composite
def damaged(draw, sound, within=None):
    """Bytes that are cut, or have a few runs changed, added or dropped in the first `within`."""
    data = bytearray(sound)
    runs = st.sampled_from([b"", b"\0" * 8, b"\xff" * 8, b"\xff\xff\xff\x7f"]) | st.binary(
        max_size=4
    )
    for _ in range(draw(st.integers(1, 3))):
        at, run = draw(st.integers(0, within or len(sound))), draw(runs)
        data[at : at + draw(st.sampled_from([len(run), len(run), 0, 3, len(data)]))] = run
    return bytes(data)


@contextlib.contextmanager
def bounded(megabytes=64):
    """The limits only tell a runaway from a parser that works; they measure nothing."""

    def give_up(*_):
        raise SystemExit("it took over 20 s of CPU time")

    before = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, 20)
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < megabytes << 20
    finally:
        tracemalloc.stop()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
