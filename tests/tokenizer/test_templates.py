"""What is learnt from a template: its calls are read back and enforced, and no message is lost."""

import itertools
import json
import re

import llguidance
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minivllm import RequestError
from tests.support import scripted, templates
from tests.support.templates import OURS, STRICT, TOOLS, Model, calling, user

HERMES = scripted.HERMES


def refusing(condition, source=HERMES):
    """Return a template that fails where `condition` holds for a message `m` or the one before."""
    check = "{% set before = loop.previtem or {} %}{% if " + condition + " %}{{ 1 / 0 }}{% endif %}"
    return "{% for m in messages %}" + check + "{% endfor %}" + source


def dropping(condition):
    return HERMES.replace("{{ m.content }}", "{{ m.content if not (" + condition + ") }}")


TURNS = "m.role != 'system' and (m.role == 'assistant') == (before.role not in ('user', 'tool'))"
STRICT_TEMPLATES = {
    "one system": dropping("m.role == 'system' and not loop.first"),
    "no system": refusing("m.role == 'system'"),
    "systems first": (
        "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}"
        + dropping("m.role == 'system'")
    ),
    "alternating": refusing(f"m.role != 'tool' and {TURNS}"),
    "no tool role": refusing(f"m.role == 'tool' or {TURNS}"),
    "short ids": refusing("m.tool_calls and m.tool_calls[0].id | length != 9").replace(
        "{{ m.content }}",
        "{{ m.content }}{{ m.tool_call_id }}{{ m.tool_calls | map(attribute='id') | join(' ') }} ",
    ),
    "one call": refusing("m.tool_calls | length > 1"),
    "calls alone": dropping("m.tool_calls"),
    "described tools": "{% for t in tools or [] %}{{ 'a' + t.function.description }}{% endfor %}"
    + HERMES,
    "no tools": "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}",
}
EVERY = OURS | {"hermes": HERMES, "llama3": scripted.LLAMA3} | STRICT_TEMPLATES
MODELS = {}


def model_of(name, special=True):
    if (name, special) not in MODELS:
        MODELS[name, special] = Model(EVERY[name], ["<|call|>"], special)
    return MODELS[name, special]


@pytest.mark.parametrize("special", [True, False], ids=["tags are tokens", "tags are text"])
@pytest.mark.parametrize("name", [*OURS, "hermes", "llama3", "no tools"])
def test_calls_are_read_back_and_held_to_their_schemas(name, special):
    templates.check_calls(model_of(name, special))
    templates.check_grammar(model_of(name, special), seeds=4)


@pytest.mark.parametrize("name", ["xml", "keys", "typed", "named", "hermes"])
def test_the_grammar_accepts_what_the_template_writes(name):
    model = model_of(name)
    calls = [("forecast", {"city": "Oslo", "days": 3, "note": 'a "<b>"\n'}), ("get-time_2", {})]
    _, grammar, shared = model.ask([user("Q?")], tools=STRICT)
    vocabulary = llguidance.LLTokenizer(model.tokenizer.to_str(), None, model.ends)

    def accepts(calls):
        reply = templates.written_reply(model, calls, content="Let me see.").removesuffix("</s>")
        matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0)
        whole = matcher.consume_tokens(model.tokenizer.encode(reply).ids) and matcher.is_accepting()
        return whole and model.read(shared, reply, 5)[2] == calls

    assert accepts(calls)
    for wrong in ({"city": "Rome", "days": 3}, {"city": "Oslo", "days": 10}, {"city": "Oslo"}):
        assert not accepts([("forecast", wrong)])


def test_a_tool_with_no_usable_schema_takes_any_arguments():
    model, odd = model_of("keys"), templates.tool("odd", {})
    odd["function"]["parameters"] = {"type": "object", "additionalProperties": True}
    _, grammar, shared = model.ask([user("?")], tools=[odd], tool_choice="required")
    reply = templates.written_reply(model, calls := [("odd", {"a": 1, "b": [2]})])
    vocabulary = llguidance.LLTokenizer(model.tokenizer.to_str(), None, model.ends)
    assert llguidance.LLMatcher(vocabulary, grammar).consume_tokens(
        model.tokenizer.encode(reply).ids
    )
    assert model.read(shared, reply, 1)[2] == calls


def test_a_strict_rule_that_pairs_cannot_keep_is_named():
    tool = templates.tool("f", {"a": {"type": "integer"}}, strict=True)
    tool["function"]["parameters"] |= {"minProperties": 1, "additionalProperties": False}
    with pytest.raises(RequestError, match="minProperties"):
        model_of("xml").ask([user("?")], tools=[tool])


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("xml", "<|ponder|>Hm <call=x>.<|answer|>Yes."),
        (
            "harmony",
            "<|channel|>analysis<|message|>Hm <call=x>.<|end|><|start|>assistant<|channel|>final"
            "<|message|>Yes.",
        ),
    ],
)
@pytest.mark.parametrize("tools", [[], TOOLS], ids=["no tools", "tools"])
def test_reasoning_is_read_and_written_in_the_templates_own_way(name, reply, tools):
    model = model_of(name)
    past = calling([("forecast", {})], reasoning_content="Earlier thought")
    prompt, _, shared = model.ask([user("?"), past, {"role": "tool", "content": "3"}], tools=tools)
    assert "Earlier thought" in prompt
    assert model.read(shared, reply, 1) == ("Hm <call=x>.", "Yes.", [])


def test_markers_round_the_content_are_dropped():
    source = templates.with_calls("", "{{ 'Reply:' if m.role == 'assistant' }}", "<done></s>")
    _, _, shared = (model := Model(source)).ask([user("?")])
    assert model.read(shared, "Reply: A <do> B<done>", 1) == ("", "A <do> B", [])


@pytest.mark.parametrize("name", EVERY)
def test_awkward_conversations_reach_every_template(name):
    templates.check_conversations(model_of(name))


@st.composite
def valid_conversations(draw):
    marks = map("zz{}z".format, itertools.count())
    turns = []
    for kind in draw(
        st.lists(st.sampled_from(["system", "user", "assistant", 1, 2]), min_size=1, max_size=7)
    ):
        if isinstance(kind, str):
            turns.append({"role": kind, "content": next(marks)})
            continue
        content = next(marks) if draw(st.booleans()) else ""
        turns.append(calling([("forecast", {})] * kind, 10 * len(turns), content=content))
        for call in turns[-1]["tool_calls"]:
            turns.append({"role": "tool", "tool_call_id": call["id"], "content": next(marks)})
    return turns


@given(valid_conversations(), st.sampled_from(sorted(EVERY)))
def test_any_conversation_arrives_whole_and_in_order_and_the_next_turn_extends_it(turns, name):
    def prompt(turns):
        return model_of(name).ask(turns, tools=TOOLS, add_generation_prompt=False)[0]

    first = prompt(turns)
    assert re.findall(r"zz\d+z", first) == re.findall(r"zz\d+z", json.dumps(turns))
    if any(turn["role"] == "user" for turn in turns):
        later = prompt([*turns, {"role": "system", "content": "zzz"}, user("zzz")])
        assert later.startswith(first[: first.rindex("z")])


def test_long_ids_become_distinct_ones_that_still_pair_calls_with_results():
    *_, turns, _ = templates.conversations()
    prompt = model_of("short ids").ask(turns, tools=TOOLS)[0]
    called, answered = (
        re.findall(r"[A-Z2-7]{9}(?![A-Z2-7])", prompt)[at : at + 2] for at in (0, 2)
    )
    assert called == answered and len(set(called)) == 2


def test_a_tool_that_the_template_fails_on_is_completed():
    tool = {"type": "function", "function": {"name": "bare"}}
    assert (
        '[tools]{"type": "function"'
        in model_of("described tools").ask([user("?")], tools=[tool])[0]
    )


def test_what_a_template_takes_is_left_as_it_is():
    for turns in templates.conversations():
        right = json.loads(
            json.dumps(turns).replace('"{\\"city\\": \\"', '{"city": "').replace('\\"}"', '"}')
        )
        model = model_of("hermes")
        assert model.ask(turns, tools=TOOLS)[0] == model.template.render(right, tools=TOOLS)
