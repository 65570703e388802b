"""What the fields of a body become, and that `tap --replay` can send each of them again."""

import json

import pytest
from msgspec import to_builtins

from minivllm.api.endpoints import ENDPOINTS
from minivllm.api.served import Catalog, Served
from minivllm.batch.rows import route
from minivllm.errors import RequestError
from minivllm.tap.replay import as_call
from tests.support.scripted import CLOCK, WEATHER

USER = {"role": "user", "content": "a"}
SCHEMA = {"type": "array"}
ALLOWED = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CLOCK]}}


def request(path="/chat", **fields):
    return ENDPOINTS[path](
        {"messages": [USER], **fields}, "req-1", Catalog([Served(["m"])])
    ).request


def flat(message):
    """Every field of a request and of its parts, by name."""
    fields = to_builtins(message)
    chat = fields["prompts"][0]
    fields |= fields["sampling"] | (fields["schema"] or {}) | chat | json.loads(chat["variables"])
    return fields | {"turn": json.loads(chat["turns"])[-1]}


@pytest.mark.parametrize(
    ("given", "right"),
    [
        ({"cache_salt": "s", "stop_token_ids": [4], "allowed_token_ids": [5]}, None),
        ({"skip_special_tokens": False, "add_special_tokens": True, "repeat_last_n": 8}, None),
        ({"reasoning_effort": "low", "documents": [{"text": "b"}]}, None),
        ({"reasoning_effort": "none"}, {"enable_thinking": False}),
        ({"include_stop_str_in_output": True}, {"include_stop": True}),
        (
            {"repeat_penalty": 1.5, "n_predict": 7},
            {"repetition_penalty": 1.5, "default_max_tokens": 7},
        ),
        ({"thinking_token_budget": 0}, {"thinking_budget": 0}),
        (
            {"continue_final_message": True},
            {"continue_final": True, "add_generation_prompt": False},
        ),
        (
            {"tools": [WEATHER, CLOCK], "tool_choice": ALLOWED},
            {"allowed_tools": ["clock"], "tool_choice": "required"},
        ),
        (
            {"response_format": {"type": "json_object", "schema": SCHEMA}},
            {"text": json.dumps(SCHEMA)},
        ),
        ({"json_schema": {}}, {"text": "{}", "param": "json_schema"}),
        ({"guided_json": json.dumps(SCHEMA)}, {"text": json.dumps(SCHEMA), "strict": True}),
        ({"guided_regex": "a+"}, {"text": "a+", "syntax": "regex", "param": "guided_regex"}),
        ({"structured_outputs": {"choice": ["a"]}}, {"text": '["a"]', "syntax": "choice"}),
        ({"grammar": 'root ::= "a"'}, {"syntax": "grammar", "param": "grammar"}),
        (
            {
                "messages": [
                    {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}
                ]
            },
            {"turn": {"role": "assistant", "content": "No."}},
        ),
        ({"grammar": "", "lora": [], "typical_p": 1.0, "use_beam_search": False}, {"schema": None}),
    ],
)
def test_a_field_reaches_the_request_and_its_replay(given, right):
    first = request(**given)
    assert flat(first).items() >= (right or given).items()
    path, body = as_call(first)
    again = request(path, **json.loads(json.dumps(body)))
    assert again.prompts == first.prompts
    kept = {name: value for name, value in (right or given).items() if name != "param"}
    assert flat(again).items() >= kept.items()


@pytest.mark.parametrize(
    ("path", "given", "right"),
    [
        (
            "/v1/messages",
            {"thinking": {"type": "enabled", "budget_tokens": 9}},
            {"enable_thinking": True, "thinking_budget": 9},
        ),
        ("/v1/messages", {"thinking": {"type": "disabled"}}, {"enable_thinking": False}),
        (
            "/v1/messages",
            {"thinking": {"type": "adaptive"}},
            {"variables": '{"add_generation_prompt": true}'},
        ),
        ("/v1/messages", {"output_config": {"effort": "low"}}, {"reasoning_effort": "low"}),
        (
            "/v1/messages",
            {
                "tools": [{"name": "f"}],
                "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
            },
            {"tool_choice": "required", "parallel_calls": False},
        ),
        ("/v1/responses", {"reasoning": {"effort": "high"}}, {"reasoning_effort": "high"}),
        (
            "/v1/responses",
            {
                "tools": [{"name": "f"}],
                "tool_choice": {
                    "type": "allowed_tools",
                    "tools": [{"type": "function", "name": "f"}, {"type": "mcp"}],
                },
            },
            {"allowed_tools": ["f"]},
        ),
        ("/api/chat", {"think": False}, {"enable_thinking": False, "drop_oldest": True}),
        (
            "/api/chat",
            {"think": "low", "truncate": False},
            {"reasoning_effort": "low", "drop_oldest": False},
        ),
        (
            "/api/chat",
            {"seed": 1, "top_k": 2, "options": {"seed": 3, "repeat_penalty": 2}},
            {"seed": 3, "top_k": 2, "repetition_penalty": 2},
        ),
        ("/api/chat", {"format": "json"}, {"text": '{"type": "object"}'}),
    ],
)
def test_a_dialects_own_field_reaches_the_request(path, given, right):
    assert flat(request(path, input="a", max_tokens=1, **given)).items() >= right.items()


def test_two_constraints_are_refused():
    with pytest.raises(RequestError, match="guided_regex: give it or response_format, not both"):
        request(guided_regex="a", response_format={"type": "json_object"})


def test_an_odd_tool_fails_no_request():
    odd = [
        {"name": "météo du jour!", "parameters": {}},
        {"name": "f", "parameters": {"type": "dict"}},
    ]
    [chat] = request(tools=[{"function": each} for each in odd]).prompts
    assert [json.loads(tool.definition)["function"] for tool in chat.tools] == odd
    assert json.loads(chat.tools[1].parameters.text) == {"type": "object"}


def test_a_batch_row_may_be_a_response():
    row = {"url": "/v1/responses", "body": {"input": "a", "max_output_tokens": 3}}
    path, body = route(row, {"max_tokens": 9, "temperature": 0.5})
    fields = flat(ENDPOINTS[path](body, "req-1", Catalog([Served(["m"])])).request)
    assert (fields["max_tokens"], fields["temperature"], fields["turn"]) == (3, 0.5, USER)
