import functools
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minivllm.tokenizer.parsers import make_parser
from tests.support import scripted, templates

F = ("f", '{"a": 1}')
EMPTY = ("f", "{}")
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
BARE = '{"name": "f", "parameters": {"a": 1}}'
XML = "<call=f>\n<arg=a>\n1\n</arg>\n</call>"
TEMPLATES = {"hermes": scripted.HERMES, "llama3": scripted.LLAMA3, **templates.OURS}
CASES = [
    ("hermes", f"<tool_call>[{BARE}, {BARE}]</tool_call>", "", [F, F]),
    ("xml", f"So.\n{XML}{XML} Done.", "So.Done.", [F, F]),
    ("xml", "<call=f><arg=a>1</arg></call>", "", [F]),
    ("xml", "<call=f><arg=a>1</arg>", "", [F]),
    ("xml", "<call=f><arg=a>many</arg></call>", "", [("f", '{"a": "many"}')]),
    ("xml", "<call=f><arg=s>1</arg> or</arg></call>", "", [("f", '{"s": "1</arg> or"}')]),
    ("xml", "<call=f><arg=new>[None]</arg></call>", "", [("f", '{"new": [null]}')]),
    ("xml", "<call> and <call=", None, []),
    ("python", '[f(s="a\\n", a=1)]', "", [("f", '{"s": "a\\n", "a": 1}')]),
    ("python", "[g(a=1)] or [f", None, []),
    ("instructed", f"<|tool_call|>[{BARE}]", "", [F]),
    ("instructed", f"<tool_call>[{BARE}]", "", [F]),
    (
        "harmony",
        '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}',
        "",
        [F],
    ),
    ("harmony", "<|channel|>final<|message|>1 < 2 ", "1 < 2 ", []),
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


@functools.cache
def learnt(style):
    tools = [templates.tool("f", {"a": {"type": "integer"}, "s": {"type": "string"}})]
    return templates.Model(TEMPLATES[style]).ask([templates.user("?")], tools=tools)[2]


def new_parser(style):
    shared = learnt(style)
    return make_parser(shared.markup, shared.calling)


def parse(style, chunks):
    parser = new_parser(style)
    content, calls = "", []
    for chunk in [*chunks, None]:
        _, text, parts = parser.parse(chunk or "", last=chunk is None)
        content += text
        for part in parts:
            calls += [(part.name, "")] * (part.name is not None)
            calls[part.index] = (calls[part.index][0], calls[part.index][1] + part.arguments)
    return content, calls


@pytest.mark.parametrize(("style", "text", "content", "calls"), CASES)
def test_whole_or_a_character_at_a_time(style, text, content, calls):
    expected = (text if content is None else content, calls)
    assert parse(style, [text]) == parse(style, text) == expected


@pytest.mark.parametrize("name", ["get weather", "a+b (new)", "größe?"])
@pytest.mark.parametrize("text", [XML, CALL])
def test_a_tool_may_have_an_odd_name(name, text):
    model = templates.Model(TEMPLATES["xml" if text == XML else "hermes"])
    tools = [templates.tool(name, {"a": {"type": "integer"}})]
    shared = model.ask([templates.user("?")], tools=tools)[2]
    parser = make_parser(shared.markup, shared.calling)
    text = text.replace("=f>", f"={name}>").replace('"f"', json.dumps(name))
    calls = [part for each in text for part in parser.parse(each).calls]
    assert (calls[0].name, "".join(part.arguments for part in calls)) == (name, F[1])


@given(
    st.dictionaries(st.text(), st.lists(st.sampled_from(["}", '"', "\\", "</tool_call>", "{["])))
)
def test_arguments_may_hold_any_text(arguments):
    text = json.dumps(arguments)
    assert parse("hermes", CALL.replace(F[1], text)) == ("", [("f", text)])
    assert parse("llama3", BARE.replace(F[1], text)) == ("", [("f", text)])


def test_a_call_that_was_broken_before_the_limit_cut_it_is_content():
    text = "<tool_call>{no JSON, and"
    assert new_parser("hermes").parse(text, last=True, truncated=True).content == text
    assert new_parser("hermes").parse(CALL[:18], last=True, truncated=True).content == ""


def test_text_and_arguments_are_not_held_longer_than_needed():
    parser = new_parser("hermes")
    assert parser.parse("a <tool").content == "a" and parser.parse("s").content == " <tools"
    assert parser.parse(CALL[:43]).calls[0].arguments == '{"a"'
    assert new_parser("llama3").parse('{"age": 3').content == '{"age": 3'
    assert new_parser("xml").parse("<call=f><arg=s>\nab").calls[0].arguments == '{"s": "ab'


@given(st.sampled_from(CASES), st.data())
def test_any_mixture_of_markup_gives_the_same_however_it_is_cut(case, data):
    words = re.findall(r"<[^<>]*>|\w+|.", case[1], re.DOTALL)
    text = "".join(data.draw(st.lists(st.sampled_from([*words, case[1]]), max_size=12)))
    assert parse(case[0], [text]) == parse(case[0], text)
