"""A reply in any format, cut off anywhere and streamed in any pieces, is read in one way."""

import functools
import itertools
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minivllm.tokenizer.parsers import make_parser
from minivllm.tokenizer.parsers.reasoning import ReasoningParser
from tests.support import templates
from tests.support.mutation import QUICK, bounded

TOOLS = [templates.tool("f", {"a": {"type": "array"}, "s": {"type": "string"}})]
CALL = {
    "type": "function",
    "function": {"name": "f", "arguments": json.dumps({"a": [1, {}], "s": '<"\\'})},
}


@functools.cache
def learnt(style):
    """Return the request as the detokenizer gets it, and a turn as the template writes it."""
    model, question = templates.Model(templates.OURS[style]), templates.user("?")
    prompt, _, shared = model.ask([question], tools=TOOLS)
    said = {"role": "assistant", "content": "So.", "reasoning": "Hm.", "tool_calls": [CALL, CALL]}
    whole = model.ask([question, said], tools=TOOLS, add_generation_prompt=False)[0]
    same = len(
        list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(prompt, whole, strict=False)))
    )
    return shared, whole[same:]


def read(shared, pieces):
    markup = shared.markup
    thinker = shared.thinking != "no" and ReasoningParser(
        shared.thinking, markup.think, markup.end_think
    )
    parser = make_parser(markup, shared.calling)
    reasoning, content, calls = "", "", {}
    for number, piece in enumerate(pieces, 1):
        last = number == len(pieces)
        thought, piece = thinker.parse(piece, last) if thinker else ("", piece)
        parsed = parser.parse(piece, last, last)
        reasoning, content = reasoning + thought + parsed.reasoning, content + parsed.content
        for part in parsed.calls:
            calls[part.index] = calls.get(part.index, part.name) + part.arguments
    return reasoning, content, calls


@pytest.mark.parametrize("style", templates.OURS)
@QUICK
@given(data=st.data())
def test_the_pieces_make_no_difference(style, data):
    shared, turn = learnt(style)
    words = re.findall(r"<[^<>]*>|\w+|.", turn, re.DOTALL)
    start = turn[: data.draw(st.integers(0, len(turn)))]
    text = start + "".join(data.draw(st.lists(st.sampled_from([*words, turn]), max_size=6)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=12)))
    with bounded():
        pieces = [text[a:b] for a, b in itertools.pairwise([0, *cuts, len(text)])]
        assert read(shared, pieces) == read(shared, [text])


@pytest.mark.parametrize("style", templates.OURS)
@pytest.mark.parametrize("filler", ["[", '{"a":', " ", "<", "\\"])
def test_a_model_that_repeats_itself_inside_a_call(style, filler):
    shared, turn = learnt(style)
    start = turn[: turn.index("[1") + 1]
    with bounded():
        assert any(read(shared, [start, *[filler * 4] * 500]))
