"""Any body, on any route, gives a request that the ring can carry and tokenize, or a 4xx."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minivllm.api.checks import parse_json
from minivllm.api.dialects.base import encode_json
from minivllm.api.endpoints import ENDPOINTS
from minivllm.api.served import Catalog, Served
from minivllm.errors import RequestError
from minivllm.loader.prepare import prepare
from minivllm.tokenizer.encoder import Encoder
from minivllm.wire import codec
from minivllm.wire import messages as m
from tests.support import scripted
from tests.support.mutation import QUICK, bounded, damaged, edited

SCHEMA = {
    "type": "object",
    "properties": {"a": {"$ref": "#/$defs/b"}, "c": {"anyOf": [{"enum": [1]}, {"pattern": "^a"}]}},
    "required": ["a"],
    "$defs": {"b": {"type": "array", "items": {"type": "integer", "minimum": 1}, "maxItems": 2}},
}
TOOL = {"name": "f", "description": "d", "parameters": SCHEMA}
SAMPLING = {"model": "m", "temperature": 1, "stop": ["a"], "logit_bias": {"5": 1}, "max_tokens": 5}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": [1]}'}}
CHAT = SAMPLING | {
    "messages": [
        {"role": "system", "content": [{"type": "text", "text": "a"}]},
        {"role": "assistant", "content": None, "tool_calls": [CALL], "reasoning": "b"},
        {"role": "tool", "tool_call_id": "1", "content": "c"},
    ],
    "tools": [{"type": "function", "function": TOOL}],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
}
FORMAT = {"type": "json_schema", "json_schema": {"schema": SCHEMA, "strict": True}}
COMPLETION = SAMPLING | {"prompt": [[5, 6], [7]], "response_format": FORMAT, "logprobs": 1}
RESPONSES = {
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "b"}]},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "c"},
    ],
    "tools": [
        {"type": "namespace", "name": "n", "tools": [{"type": "function", **TOOL}]},
        {
            "type": "custom",
            "name": "g",
            "format": {"type": "grammar", "syntax": "regex", "definition": "a"},
        },
    ],
    "text": {"format": {"type": "json_schema", "name": "s", "schema": SCHEMA}},
}
USE = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": [1]}}
MESSAGES = {
    "max_tokens": 5,
    "system": [{"type": "text", "text": "a"}],
    "messages": [
        {
            "role": "assistant",
            "content": [{"type": "thinking", "thinking": "b", "signature": ""}, USE],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "c"}]},
    ],
    "tools": [{"name": "f", "input_schema": SCHEMA}],
    "thinking": {"type": "enabled", "budget_tokens": 2},
}
OLLAMA = {"options": {"num_predict": 5, "seed": -1}, "format": SCHEMA, "think": True}
SAID = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
RERANK = {"query": "a", "documents": ["b", {"text": "c"}], "top_n": 1}
SOUND = {
    "/v1/completions": COMPLETION,
    "/generate": COMPLETION,
    "/v1/chat/completions": CHAT,
    "/chat": CHAT,
    "/v1/embeddings": {"input": ["a", "b"], "dimensions": 2, "truncate": True},
    "/tokenize": {"messages": CHAT["messages"], "tools": CHAT["tools"]},
    "/detokenize": {"tokens": [5, 6]},
    "/v1/responses": RESPONSES,
    "/v1/messages": MESSAGES,
    "/v1/messages/count_tokens": MESSAGES,
    "/api/chat": OLLAMA | {"messages": [SAID, {"role": "tool", "content": "a"}]},
    "/api/generate": OLLAMA | {"prompt": "a", "system": "b"},
    "/api/embed": {"input": "a"},
    "/api/embeddings": {"prompt": "a"},
    "/api/show": {"model": "m"},
    "/v1/rerank": RERANK,
    "/classify": {"input": ["a"]},
}
CATALOG = Catalog([Served(["m"], loaded=m.Switch("m", 2000))])


@pytest.fixture(scope="module")
def encoder(tmp_path_factory, state_dir):
    scripted.build(folder := tmp_path_factory.mktemp("thinker"), scripted.THINKER, ["a"])
    return Encoder(m.ModelLoaded(prepare(1, str(folder), None, state_dir), 2000), None)


def run(path, data, encoder):
    endpoint = ENDPOINTS[path](parse_json(data), "req-1", CATALOG)
    if endpoint.answer is not None:
        return encode_json(endpoint.answer)
    request = codec.decode(codec.encode(endpoint.request))
    method = {m.Request: encoder.encode, m.Tokenize: encoder.tokenize}
    return codec.decode(codec.encode(method.get(type(request), encoder.detokenize)(request)))


def test_every_endpoint_has_a_sound_body(encoder):
    assert {ENDPOINTS[path] for path in SOUND} == set(ENDPOINTS.values())
    for path in SOUND.keys() - {"/v1/rerank", "/classify"}:  # the model has no head for these
        assert run(path, json.dumps(SOUND[path]).encode(), encoder)


@pytest.mark.parametrize("path", SOUND)
@QUICK
@given(data=st.data())
def test_a_result_or_a_clear_error(path, data, encoder):
    names = sorted(ENDPOINTS[path].body_type.model_fields) + ["$ref", "type", "allOf", "not"]
    texts = edited(SOUND[path], names).map(lambda body: json.dumps(body).encode())
    body = data.draw(texts | texts | texts.flatmap(damaged))
    with bounded():
        try:
            run(path, body, encoder)
        except RequestError as error:
            assert 400 <= error.status < 500 and 0 < len(str(error)) < 2000
            encode_json(ENDPOINTS[path].error(error))
            codec.check(m.RequestFailed.from_error("req-1", error))
