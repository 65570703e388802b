import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minivllm.tokenizer.parsers import TOOL_PARSERS
from minivllm.wire.messages import Calling

F = ("f", '{"a": 1}')
EMPTY = ("f", "{}")
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
BARE = '{"name": "f", "parameters": {"a": 1}}'
CASES = [
    ("hermes", "Plain  text, a < b <tool> \n", None, []),
    ("hermes", f"Sure. \n{CALL}\n{CALL}\n", "Sure.", [F, F]),
    ("hermes", f"<<{CALL}\nDone <b>", "<<Done <b>", [F]),
    ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>', "", [F]),
    ("hermes", '<tool_call>{"name": "f"}</tool_call>', "", [EMPTY]),
    ("hermes", '<tool_call>{"name": "f", "arguments": "{}"}', "", [EMPTY]),
    ("hermes", f'<tool_call>{{"name": "f", "arguments": {{}}</tool_call>{CALL}', "", [EMPTY, F]),
    ("hermes", '<tool_call>{"name": "g", "arguments": {}}', "", [("g", "{}")]),
    ("hermes", "<tool_call>no JSON</tool_call>", None, []),
    ("hermes", '<tool_call>{"name": 5}</tool_call>', None, []),
    ("hermes", BARE, None, []),
    ("llama3", f" {BARE}", "", [F]),
    ("llama3", f"{BARE}; {BARE}", "", [F, F]),
    ("llama3", '{"type": "function", "name": "f", "parameters": {}}', "", [EMPTY]),
    ("llama3", f"Use {BARE}", None, []),
    ("llama3", '{"name": "Ada", "parameters": {}}', None, []),
    ("llama3", '{"name": "f"}', None, []),
    ("llama3", '{"age": 36, "name": "f"}', None, []),
    ("llama3", '{"name": "f", "age": 36}', None, []),
]


def new_parser(style):
    return TOOL_PARSERS[style](Calling(style, ["f"], True))


def parse(style, chunks):
    parser = new_parser(style)
    content, calls = "", []
    for chunk in chunks:
        text, parts = parser.parse(chunk)
        content += text
        for part in parts:
            calls += [(part.name, "")] * (part.name is not None)
            calls[part.index] = (calls[part.index][0], calls[part.index][1] + part.arguments)
    return content + parser.flush(truncated=False), calls


@pytest.mark.parametrize(("style", "text", "content", "calls"), CASES)
def test_whole_or_a_character_at_a_time(style, text, content, calls):
    expected = (text if content is None else content, calls)
    assert parse(style, [text]) == parse(style, text) == expected


@given(
    st.dictionaries(st.text(), st.lists(st.sampled_from(["}", '"', "\\", "</tool_call>", "{["])))
)
def test_arguments_may_hold_any_text(arguments):
    text = json.dumps(arguments)
    assert parse("hermes", CALL.replace(F[1], text)) == ("", [("f", text)])
    assert parse("llama3", BARE.replace(F[1], text)) == ("", [("f", text)])


def test_text_and_arguments_are_not_held_longer_than_needed():
    parser = new_parser("hermes")
    assert parser.parse("a <tool")[0] == "a" and parser.parse("s")[0] == " <tools"
    assert parser.parse(CALL[:43])[1][0].arguments == '{"a"'
    assert new_parser("llama3").parse('{"age":')[0] == '{"age":'
