"""Thinking models' reasoning comes apart from their content."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minivllm import LLM, SamplingParams
from minivllm.api.bodies import ChatBody
from minivllm.tokenizer.parsers.reasoning import ReasoningParser
from tests.support import scripted
from tests.support.scripted import THINKER, WEATHER

QUESTION = [{"role": "user", "content": "?"}]
PARTS = st.lists(st.sampled_from(["<think>", "</think>", "<", "</th", "<th", "\n", " ", "a"]))


def split_whole(text, thinking):
    if thinking == "may":
        if not text.lstrip().startswith("<think>"):
            return "", text
        text = text.lstrip().removeprefix("<think>")
    reasoning, _, content = text.partition("</think>")
    return reasoning.strip(), content.lstrip()


@given(PARTS, st.sampled_from(["may", "begun"]), st.integers(1, 9))
def test_any_text_in_chunks_of_any_size(parts, thinking, size):
    text = "".join(parts)
    parser = ReasoningParser(thinking, "<think>", "</think>")
    parsed = [parser.parse(text[at : at + size], False) for at in range(0, len(text), size)]
    parsed.append(parser.parse("", True))
    assert tuple(map("".join, zip(*parsed, strict=True))) == split_whole(text, thinking)


@pytest.fixture(scope="module", params=["one token", "special", "several tokens"])
def thinker(request, tmp_path_factory):
    opener, closer = ["<think>"], ["</think>"]
    if request.param == "several tokens":
        opener, closer = ["<thi", "nk>"], ["</t", "hink>"]
    script = [*opener, "\nNo <tool_call> yet.", " So.\n", *closer, "\n\n", "Yes!"]
    folder = tmp_path_factory.mktemp("thinker")
    special = (opener + closer) * (request.param == "special")
    [start] = scripted.build(folder, THINKER, script, special=special)
    llm = LLM(folder)
    ids = scripted.transformers.AutoTokenizer.from_pretrained(folder).vocab
    llm.start = start
    llm.one_token = len(closer) == 1
    llm.inside = {str(ids["\nNo <tool_call> yet."]): 20}
    return llm


def ask(llm, bias=None, tools=(), variables=None, **more):
    params = SamplingParams(
        temperature=0, logit_bias=bias or llm.start, **{"max_tokens": 40} | more
    )
    return llm.chat(QUESTION, params, tools=tools, chat_template_kwargs=variables)[0]


def test_the_reasoning_is_neither_content_nor_a_call(thinker):
    for reply in (
        ask(thinker),
        ask(thinker, tools=[WEATHER]),
        ask(thinker, thinker.inside, variables={"suffix": "<think>\n"}),
    ):
        assert (reply.reasoning_content, reply.text) == ("No <tool_call> yet. So.", "Yes!")


def test_no_reasoning_effort_turns_thinking_off():
    body = ChatBody.check({"messages": QUESTION, "reasoning_effort": "none"})
    assert json.loads(body.chat().variables)["enable_thinking"] is False


def test_a_reply_that_is_cut_while_thinking(thinker):
    reply = ask(thinker, thinker.inside, variables={"suffix": "<think>\n"}, max_tokens=1)
    assert (reply.reasoning_content, reply.text) == ("No <tool_call> yet.", "")


@pytest.mark.parametrize("budget", [0, 1])
def test_a_budget_closes_the_reasoning_where_its_closer_is_a_token(thinker, budget):
    fields = {"messages": QUESTION, "thinking_token_budget": budget, "logit_bias": thinker.inside}
    fields |= {"temperature": 0, "max_tokens": 9, "chat_template_kwargs": {"suffix": "<think>\n"}}
    [(_, [reply])] = thinker._ring.gather([ChatBody.check(fields).message("budget")])
    limited = "No <tool_call> yet." * budget
    assert reply.reasoning == (limited if thinker.one_token else "No <tool_call> yet. So.")


def test_without_thinking_all_is_content(thinker):
    closed = ask(thinker, thinker.inside, variables={"suffix": "<think>\n\n</think>\n\n "})
    [completed] = thinker.generate("?", SamplingParams(temperature=0, logit_bias=thinker.start))
    for reply in (closed, completed):
        assert not reply.reasoning_content and "yet. So." in reply.text


@pytest.mark.parametrize("suffix", ["", "<think>\n"])
def test_a_schema_holds_for_the_content_alone(thinker, suffix):
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": 7}}}
    bias = thinker.inside if suffix else thinker.start
    reply = ask(thinker, bias, variables={"suffix": suffix}, response_format=schema)
    assert reply.reasoning_content.startswith("No ") and json.loads(reply.text) == 7
