"""Conversations as ids, against `apply_chat_template`."""

import json

import pytest
import transformers
from msgspec.structs import replace

from minivllm import LLM, RequestError
from minivllm.api.bodies import ChatBody
from minivllm.errors import SettingsError
from minivllm.loader.prepare import prepare
from minivllm.tokenizer.chat.model import read_template
from minivllm.tokenizer.encoder import Encoder
from minivllm.wire.messages import ModelLoaded
from tests.support import scripted, tiny
from tests.support.engine import greedy
from tests.support.scripted import WEATHER

USER = {"role": "user", "content": "My dog"}
SYSTEM = {"role": "system", "content": "Be brief."}
FUNCTION = {"name": "weather", "arguments": {"city": "Tromsø"}}
CALLED = {"id": "1", "type": "function", "function": FUNCTION}
RESULT = {"role": "tool", "content": "3", "tool_call_id": "1"}
NO_SYSTEM = "{% for m in messages %}{{ 1 / 0 if m.role == 'system' else m.content }}|{% endfor %}"


@pytest.fixture(scope="module")
def model(tmp_path_factory, state_dir):
    scripted.build(folder := tmp_path_factory.mktemp("chat"), scripted.HERMES)
    return prepare(1, str(folder), None, state_dir), transformers.AutoTokenizer.from_pretrained(
        folder
    )


def encode(model, messages, template=scripted.HERMES, length=2000, **fields):
    named = {"default": template} if isinstance(template, str) else template
    manifest = model[0] if template == scripted.HERMES else replace(model[0], chat_templates=named)
    request = ChatBody.check({"messages": messages, **fields}).message("a")
    return next(Encoder(ModelLoaded(manifest, length), None).encode(request).sequence_requests())


def text(model, *args, **fields):
    return model[1].decode(encode(model, *args, **fields).prompt)


@pytest.mark.parametrize("template", [scripted.HERMES, scripted.LLAMA3], ids=["hermes", "llama3"])
def test_one_bos_null_content_and_arguments_as_objects(model, template):
    as_text = CALLED | {"function": FUNCTION | {"arguments": json.dumps(FUNCTION["arguments"])}}
    sent = [USER, {"role": "assistant", "content": None, "tool_calls": [as_text]}, RESULT]
    meant = [USER, {"role": "assistant", "content": "", "tool_calls": [CALLED]}, RESULT]
    right = model[1].apply_chat_template(
        meant, [WEATHER], chat_template=template, add_generation_prompt=True
    )
    found = encode(model, sent, template, tools=[WEATHER])
    assert found.prompt == right["input_ids"] and found.prompt.count(1) == 1
    assert found.markup.calls.first == ["<tool_call>" * (template == scripted.HERMES)]


def test_what_transformers_gives_a_template(model):
    template = (
        "{% for m in messages %}\n  {% generation %}"
        "{{ m | tojson(sort_keys=true) }}{% endgeneration %}"
        "{% break %}{% endfor %}{{ eos_token }}{{ tools }}{{ mood }}{{ strftime_now('%%') }}"
    )
    turns = [USER | {"content": "<é>"}, USER]
    right = model[1].apply_chat_template(turns, chat_template=template, mood="calm")
    assert (
        encode(model, turns, template, chat_template_kwargs={"mood": "calm"}).prompt
        == right["input_ids"]
    )


def test_the_plain_template_adds_a_bos_and_stops_at_the_next_turn(model):
    found = encode(model, [SYSTEM, USER], {})
    assert found.prompt == model[1]("System: Be brief.\n\nUser: My dog\n\nAssistant:").input_ids
    assert "\nUser:" in found.stop and not encode(model, [USER]).stop


def test_a_template_for_tools_is_used_only_with_tools(model):
    both = {"default": "plain", "tool_use": scripted.HERMES}
    assert (
        text(model, [USER], both)
        == text(model, [USER], both, tools=[WEATHER], tool_choice="none")
        == "plain"
    )
    assert "[tools]" in text(model, [USER], both, tools=[WEATHER])


def test_a_template_with_no_system_role_or_tools_gets_them_as_a_users_words(model):
    turns = [SYSTEM, USER, {"role": "assistant", "tool_calls": [CALLED]}, RESULT, RESULT]
    first, call, results, _ = text(model, turns, NO_SYSTEM, tools=[WEATHER]).split("|")
    assert first.startswith("Be brief.") and "in °C" in first and first.endswith("My dog")
    assert "Tromsø" in call and results.count("returned:\n3") == 2


def test_a_template_that_shows_tools_but_no_calls_is_told_how_to_write_them(model):
    template = "{{ tools }}{% for m in messages %}{{ m.content }}{% endfor %}"
    prompt = text(model, [USER], template, tools=[WEATHER])
    assert prompt.count("in °C") == 1 and '<tool_call>\n{"name": ' in prompt


def test_a_chat_runs_to_the_end_of_the_context_whatever_it_asks_for(model):
    found = encode(model, [USER], length=100, max_tokens=32000)
    assert len(found.prompt) + found.max_tokens == 100
    assert not encode(model, [USER] * 3, max_tokens=32000, truncation="auto").dropped_messages
    with pytest.raises(RequestError, match="the prompt has"):
        encode(model, [USER], length=len(found.prompt), max_tokens=32000)


def test_the_last_message_is_continued_as_transformers_does_it(model):
    template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}[end]{% endfor %}"
    turns = [USER, {"role": "assistant", "content": "My dog"}]
    right = model[1].apply_chat_template(turns, chat_template=template, continue_final_message=True)
    assert encode(model, turns, template, continue_final_message=True).prompt == right["input_ids"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_file_as_an_editor_saves_it(tmp_path, encoding):
    source = "é{% for m in messages %}\n{{ m.content }}\n{% endfor %}"
    (path := tmp_path / "chat.jinja").write_text(source, encoding, newline="\r\n")
    assert read_template(path) == source


@pytest.mark.parametrize(
    ("source", "cause"), [(None, "No such file"), ("\n{% for %}", "line 2"), ("", "never uses")]
)
def test_a_template_file_that_cannot_be_used(tmp_path, source, cause):
    if source is not None:
        (tmp_path / "chat.jinja").write_text(source)
    with pytest.raises(SettingsError, match=cause):
        read_template(tmp_path / "chat.jinja")


def test_the_setting_takes_the_place_of_the_models_template(tiny_llama, tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ messages[0].content }} likes")
    llm = LLM(tiny_llama, chat_template=tmp_path / "chat.jinja")
    ids = tiny.tokenizer()("My dog likes", add_special_tokens=False).input_ids
    [reply], [right] = llm.chat([USER], greedy(5)), llm.generate(ids, greedy(5))
    assert (reply.prompt_tokens, reply.token_ids) == (right.prompt_tokens, right.token_ids)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% for %}", "Expected an expression"),
        ("{% for _ in range(99999) %}{{ 'a' * 9999 }}{% endfor %}", "wrote more than"),
    ],
)
def test_a_template_that_fails_or_leaves_its_sandbox_refuses_the_request(model, template, cause):
    with pytest.raises(RequestError, match=cause):
        encode(model, [USER], template)


def test_truncation_drops_the_fewest_whole_turns_and_keeps_the_system_message(model):
    rounds = [
        [USER | {"content": str(n)}, {"role": "assistant", "tool_calls": [CALLED]}, RESULT]
        for n in range(4)
    ]
    turns = [SYSTEM, *(turn for each in rounds for turn in each), USER]
    for kept in (turns, [SYSTEM, *turns[7:]], [SYSTEM, USER]):
        right = encode(model, kept).prompt
        found = encode(model, turns, length=len(right) + 5, max_tokens=5, truncation="auto")
        assert (found.prompt, found.dropped_messages) == (right, len(turns) - len(kept))
    with pytest.raises(RequestError, match="maximum context length"):
        encode(model, turns, length=len(right), max_tokens=5, truncation="auto")
