import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minivllm.tokenizer.parsers.tool_calls import ToolCallParser
from minivllm.wire.messages import Calling

F, EMPTY = ("f", '{"a": 1}'), ("f", "{}")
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
    ("llama3", '{"age": 36, "name": "f"}', None, []),
    ("llama3", '{"name": "f", "age": 36}', None, []),
]


def read(style, deltas):
    reader, content, calls = ToolCallParser(Calling(style, ["f"], True)), "", []
    for delta in deltas:
        text, parts = reader.read(delta)
        content += text
        for part in parts:
            calls += [(part.name, "")] * (part.name is not None)
            calls[part.index] = (calls[part.index][0], calls[part.index][1] + part.arguments)
    return content + reader.rest(cut=False), calls


@pytest.mark.parametrize(("style", "text", "content", "calls"), CASES)
def test_whole_or_a_character_at_a_time(style, text, content, calls):
    assert read(style, [text]) == read(style, text) == (text if content is None else content, calls)


@given(
    st.dictionaries(st.text(), st.lists(st.sampled_from(["}", '"', "\\", "</tool_call>", "{["])))
)
def test_arguments_may_hold_any_text(arguments):
    text = json.dumps(arguments)
    assert read("hermes", CALL.replace(F[1], text)) == ("", [("f", text)])
    assert read("llama3", BARE.replace(F[1], text)) == ("", [("f", text)])


def test_text_and_arguments_are_not_held_longer_than_needed():
    reader = ToolCallParser(Calling("hermes", ["f"], True))
    assert reader.read("a <tool")[0] == "a" and reader.read("s")[0] == " <tools"
    assert reader.read(CALL[:43])[1][0].arguments == '{"a"'
    assert ToolCallParser(Calling("llama3", ["f"], True)).read('{"age":')[0] == '{"age":'
