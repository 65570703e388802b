"""Structured output and tool grammars. A random model tries all that a grammar lets it."""

import json
import threading

import jsonschema
import pytest

from minivllm import LLM, RequestError, SamplingParams
from minivllm.wire import messages as m
from minivllm.worker.sampling import grammars
from tests.support import scripted, tiny
from tests.support.engine import greedy, request
from tests.support.scripted import CLOCK, WEATHER

TEXT = {"type": "string", "maxLength": 6}
TREE = {"type": "array", "maxItems": 2, "items": {"anyOf": [{"type": "null"}, {"$ref": "#"}]}}
SCHEMAS = [
    TEXT,
    TREE,
    {"type": "object"},
    {"type": "boolean"},
    {"enum": ["é\n", 3, None, {"@": "Shutdown"}]},
    {"type": "integer", "minimum": -40, "exclusiveMaximum": 900, "multipleOf": 7},
    {"type": "number", "minimum": 0.5, "maximum": 2.25},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "uuid"},
    {"type": "array", "items": TEXT, "minItems": 1, "maxItems": 3},
    {"type": "array", "prefixItems": [{"const": 1}, TEXT], "items": False},
    {"type": ["null", "boolean"]},
    {"oneOf": [TEXT, {"type": "null"}]},
    {"allOf": [TEXT, {"minLength": 4}]},
    {
        "type": "object",
        "properties": {"a": TEXT, "b": {"$ref": "#/$defs/b"}},
        "required": ["b"],
        "additionalProperties": False,
        "$defs": {"b": {"enum": [1, 2]}},
    },
    {"type": "object", "additionalProperties": {"type": "boolean"}, "maxProperties": 2},
    {
        "type": "object",
        "patternProperties": {"^x[0-9]$": {"const": 0}},
        "additionalProperties": False,
        "maxProperties": 1,
    },
    WEATHER["function"]["parameters"],
    {"type": "null", "x-guidance": {"whitespace_pattern": "x"}},
]
QUESTION = [{"role": "user", "content": "?"}]


def shaped(schema, **more):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, **more}}


@pytest.fixture(scope="module")
def llm(tiny_llama):
    return LLM(tiny_llama)


def test_200_generations_validate_or_end_in_length(llm):
    schemas = SCHEMAS * 10
    params = [
        SamplingParams(max_tokens=60, seed=seed, response_format=shaped(schema))
        for seed, schema in enumerate(schemas)
    ]
    results = llm.generate(["My"] * 200, params)
    for schema, result in zip(schemas, results, strict=True):
        if result.finish_reason != "length":
            jsonschema.validate(
                json.loads(result.text), schema, format_checker=jsonschema.FormatChecker()
            )
    assert sum(result.finish_reason == "stop" for result in results) > 160
    assert len({result.text for result in results}) > 100


def test_only_a_schema_that_is_not_strict_may_have_keywords_passed_over(llm):
    schema = {"type": "array", "maxItems": 2, "items": TEXT, "uniqueItems": True}
    [result] = llm.generate("My", SamplingParams(response_format=shaped(schema, strict=False)))
    assert len(json.loads(result.text)) <= 2
    with pytest.raises(RequestError, match="uniqueItems"):
        llm.generate("My", SamplingParams(response_format=shaped(schema)))
    with pytest.raises(RequestError, match="ignore_eos"):
        llm.generate("My", greedy(5, response_format={"type": "json_object"}))


def test_steps_go_on_while_a_schema_compiles(tiny_llama, monkeypatch):
    """The compiling thread is held until the other request has ended."""
    ring = LLM(tiny_llama)._ring
    may_finish = threading.Event()
    handle = ring.worker.handle
    threads = []

    def on_a_thread(work):
        threads.append(
            threading.Thread(
                target=lambda: may_finish.wait() and ring._mail.append((m.SCHEDULER, work()))
            )
        )
        threads[-1].start()

    monkeypatch.setattr(ring.worker, "handle", lambda message, _: handle(message, on_a_thread))
    guided = request("guided", "My", SamplingParams(response_format=shaped({"const": 7})))
    results = ring.gather([guided, request("plain", "My", greedy(20))])
    assert next(results)[0].id == "plain" and threads[0].is_alive()
    may_finish.set()
    assert next(results)[1][0].text == "7"


def test_a_grammar_that_gives_out_midway_fails_alone(tiny_llama, monkeypatch):
    monkeypatch.setattr(
        grammars,
        "LIMITS",
        grammars.llguidance.LLParserLimits(max_lexer_states=60, precompute_large_lexemes=False),
    )
    long = SamplingParams(response_format=shaped({"type": "string", "pattern": "^[a-z]{90}$"}))
    news = list(
        LLM(tiny_llama)._ring.run(
            [request("guided", "My", long), request("plain", "My", greedy(99))]
        )
    )
    *before, error = [delta for asked, delta, _ in news if asked.id == "guided"]
    assert before and error.code == "invalid_schema"
    assert news[-1][1].finish.completion_tokens == 99


def test_llama_3_calls(tmp_path):
    call = ["<|python_tag|>", '{"name": "weather", ', '"parameters": {"city": "Oslo"}}']
    scripts = scripted.build(tmp_path, scripted.LLAMA3, call, ['{"name": "Ada"}'])
    llm = LLM(tmp_path)
    called, answered = (
        llm.chat(QUESTION, SamplingParams(temperature=0, logit_bias=start), tools=[WEATHER])[0]
        for start in scripts
    )
    assert [(c.name, c.arguments) for c in called.tool_calls] == [("weather", '{"city": "Oslo"}')]
    assert (called.text, called.finish_reason) == ("", "tool_calls")
    assert (answered.text, answered.tool_calls, answered.finish_reason) == (
        '{"name": "Ada"}',
        [],
        "stop",
    )


@pytest.mark.parametrize("style", ["hermes", "llama3", "no template"])
def test_calls_by_grammar_in_each_style(style, tmp_path):
    template = {"hermes": scripted.HERMES, "llama3": scripted.LLAMA3}.get(style)
    scripted.build(tmp_path, template) if template else tiny.build(
        tmp_path, max_position_embeddings=2048
    )
    llm = LLM(tmp_path)
    strict = [{"function": tool["function"] | {"strict": True}} for tool in (WEATHER, CLOCK)]
    allowed = [("clock", {}), ("weather", {"city": "Oslo"}), ("weather", {"city": "Lima"})]

    def outcomes(choice, **fields):
        params = SamplingParams(n=24, seed=0, temperature=100, max_tokens=500, **fields)
        results = llm.chat(QUESTION, params, tools=strict, tool_choice=choice)
        for result in (each for each in results if each.finish_reason != "length"):
            assert all((c.name, json.loads(c.arguments)) in allowed for c in result.tool_calls)
        return {
            (result.finish_reason, result.text)
            for result in results
            if result.finish_reason != "length"
        }

    assert outcomes("required") == {("tool_calls", "")}
    assert outcomes("auto", response_format=shaped({"const": 7})) == {
        ("tool_calls", ""),
        ("stop", "7"),
    }
    free = outcomes("auto")
    assert any(reason == "stop" and text for reason, text in free)
    assert style != "hermes" or any(reason == "tool_calls" and text for reason, text in free)


def test_a_tokenizer_with_more_ids_than_the_model(tmp_path):
    """As Gemma 3's text models have."""
    llm = LLM(tiny.build(tmp_path, vocab_size=288))
    assert len(tiny.tokenizer()) > 320
    [reply] = llm.generate([5], SamplingParams(response_format=shaped({"type": "boolean"})))
    assert reply.text.strip() in ("true", "false")
