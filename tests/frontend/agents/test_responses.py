import json

import openai
import pytest
from openai.types.responses import Response, ResponseItem, ResponseStreamEvent

from tests.support import sdk
from tests.support.scripted import WEATHER
from tests.support.server import events

TOOLS = [
    {"type": "function", **WEATHER["function"]},
    {"type": "function", "name": "clock"},
    {"type": "web_search"},
]
PATCH = {"type": "custom", "name": "patch", "description": "Edit a file."}
FILES = {"type": "namespace", "name": "files", "description": "On disk.", "tools": [PATCH]}


@pytest.fixture(scope="module")
def api(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key=served.key, max_retries=0) as client:
        yield client.responses


def without_ids(output):
    return [{k: v for k, v in item.items() if k not in ("id", "call_id")} for item in output]


def in_both_modes(served, script, **fields):
    """Return the whole reply, after checking it and the stream against the SDK's types."""
    body = {"model": "m", "input": "?", **served.begin[script], **fields}
    status, whole = served.call("/v1/responses", body)
    assert status == 200, whole
    sdk.typed(Response, whole)
    sdk.assert_described(served.document, "/v1/responses", whole)
    with served.open("/v1/responses", body | {"stream": True}) as response:
        stream = list(events(response))
    for number, event in enumerate(stream):
        assert sdk.typed(ResponseStreamEvent, event).sequence_number == number
    done = [event["item"] for event in stream if event["type"] == "response.output_item.done"]
    assert done == stream[-1]["response"]["output"]
    assert without_ids(done) == without_ids(whole["output"])
    assert stream[-1]["type"] == f"response.{whole['status']}"
    return whole


@pytest.mark.parametrize("stored", [False, True])
def test_a_streamed_tool_loop(served, api, stored):
    ask = {"model": "gpt-5", "tools": TOOLS, "store": stored, "instructions": "Be brief."}
    history = [{"role": "user", "content": "Weather?"}]
    with api.stream(**ask, input=history, extra_body=served.begin["calls"]) as stream:
        pieces = [e.delta for e in stream if e.type == "response.function_call_arguments.delta"]
        first = stream.get_final_response()
    thought, _, *calls = first.output
    assert (thought.content[0].text, first.output_text) == ("Hm, rain?", "Let me look.")
    assert [(c.name, json.loads(c.arguments)) for c in calls] == [
        ("weather", {"city": "Oslo"}),
        ("clock", {}),
    ]
    assert "".join(pieces) == "".join(call.arguments for call in calls)
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens

    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "wet"} for c in calls
    ]
    if stored:
        ask |= {"previous_response_id": first.id, "input": results}
    else:
        ask["input"] = [*history, *first.output, *results]
    with api.stream(**ask, extra_body=served.begin["answer"]) as stream:
        second = stream.get_final_response()
    assert second.output_text == "It is raining in Oslo."
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens / 2


def test_each_way_to_give_the_past_gives_the_same_prompt(served):
    more = {"include": ["reasoning.encrypted_content"], "reasoning": {"summary": "auto"}}
    first = in_both_modes(served, "calls", tools=TOOLS, instructions="Not inherited.", **more)
    thought, *rest = first["output"]
    question = {"role": "user", "content": "?"}
    results = [
        {"type": "function_call_output", "call_id": c["call_id"], "output": "x"} for c in rest[1:]
    ]

    def count(*past, **fields):
        body = {"input": [*past, *results], "max_output_tokens": 1, **fields}
        return served.call("/v1/responses", body)[1]["usage"]["input_tokens"]

    right = count(previous_response_id=first["id"])
    assert count(question, *({"id": item["id"]} for item in first["output"])) == right
    for key in ("content", "summary", "encrypted_content"):
        assert count(question, {"type": "reasoning", key: thought[key]}, *rest) == right
    assert count(question, {"type": "reasoning", "encrypted_content": "foreign"}, *rest) < right


def test_a_custom_tool_in_a_namespace(served):
    [call] = in_both_modes(served, "patch", tools=[FILES])["output"]
    assert (call["type"], call["namespace"], call["name"]) == ("custom_tool_call", "files", "patch")
    assert call["input"] == "+a\n"


def test_a_custom_tools_regex_is_enforced(served):
    tool = PATCH | {"format": {"type": "grammar", "syntax": "regex", "definition": "yes|no"}}
    choice = {"type": "custom", "name": "patch"}
    output = in_both_modes(
        served,
        "answer",
        tools=[tool],
        tool_choice=choice,
        reasoning={"effort": "none"},
        max_output_tokens=200,
        chat_template_kwargs={"suffix": "<think></think>"},
    )["output"]
    assert output[-1]["input"] in ("yes", "no")


def test_structured_output(served):
    shape = {"type": "json_schema", "name": "x", "schema": {"enum": ["Lima"]}, "strict": True}
    reply = in_both_modes(served, "answer", text={"format": shape})
    assert reply["output"][-1]["content"][0]["text"] == '"Lima"'


def test_a_reply_that_is_cut_is_incomplete(served):
    reply = in_both_modes(served, "calls", tools=TOOLS, max_output_tokens=8)
    assert reply["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [item["status"] for item in reply["output"]] == ["completed", "completed", "incomplete"]


def test_logprobs(served):
    [message] = in_both_modes(served, "answer", top_logprobs=2)["output"]
    [part] = message["content"]
    assert "".join(each["token"] for each in part["logprobs"]) == part["text"]
    assert {len(each["top_logprobs"]) for each in part["logprobs"]} == {2}


def test_truncation_drops_the_oldest_turns(served, api):
    long = [{"role": role, "content": "x" * 500} for role in ["user", "assistant"] * 3 + ["user"]]
    with pytest.raises(openai.BadRequestError) as caught:
        api.create(model="m", input=long)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input")
    assert in_both_modes(served, "answer", input=long, truncation="auto")["status"] == "completed"


def test_a_stored_response_is_read_listed_and_deleted(served, api):
    first = api.create(model="m", input="a", extra_body=served.begin["answer"])
    second = api.create(
        model="m", input="b", previous_response_id=first.id, extra_body=served.begin["answer"]
    )
    api.delete(first.id)
    assert api.retrieve(second.id) == second
    listed = list(api.input_items.list(second.id, limit=2, order="asc"))
    for route in ("/v1/responses/{id}", "/v1/responses/{id}/input_items"):
        sdk.assert_described(served.document, route, served.call(route.format(id=second.id))[1])
    texts = [sdk.typed(ResponseItem, item.to_dict()).content[0].text for item in listed]
    assert texts == ["a", first.output_text, "b"]
    unstored = api.create(model="m", input="a", store=False, max_output_tokens=1)
    for gone in (first.id, unstored.id):
        with pytest.raises(openai.NotFoundError):
            api.retrieve(gone)
        with pytest.raises(openai.BadRequestError) as caught:
            api.create(model="m", input="c", previous_response_id=gone)
        assert caught.value.code == "previous_response_not_found"
    with pytest.raises(openai.BadRequestError, match="background"):
        api.cancel(second.id)


def test_a_dropped_stream_is_taken_up_with_nothing_lost_or_repeated(served, api):
    long = {"ignore_eos": True, "seed": 1}
    ask = {"model": "m", "input": "a", "max_output_tokens": 400, "extra_body": long}
    with api.create(**ask, background=True, stream=True) as stream:
        seen = [next(stream) for _ in range(9)]
    response_id = seen[0].response.id
    seen += api.retrieve(response_id, stream=True, starting_after=seen[-1].sequence_number)
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    assert seen == list(api.retrieve(response_id, stream=True))
    text = "".join(event.delta for event in seen if event.type == "response.output_text.delta")
    assert text == api.retrieve(response_id).output_text == api.create(**ask).output_text


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"input": []}, "input", "is required"),
        ({"input": [{"role": "robot", "content": "a"}]}, "input", "input[0].role"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "f"}]}]},
            "input",
            "input[0].content[0].file_id: this server stores no files",
        ),
        (
            {"input": [{"type": "function_call", "name": "f"}]},
            "input",
            "input[0].call_id is required",
        ),
        ({"tools": [{"type": "function"}]}, "tools", "tools[0].name is required"),
        ({"tools": TOOLS, "tool_choice": {"type": "web_search"}}, "tool_choice", "'web_search'"),
        ({"tool_choice": {"type": "function", "name": "f"}}, "tool_choice", "does not have"),
        ({"text": {"format": {"type": "json_schema"}}}, "text", "goes with a schema"),
        ({"background": True, "store": False}, "background", "needs store"),
        ({"conversation": "conv_1"}, "conversation", "not supported"),
        ({"n": 2}, "n", "should be 1"),
    ],
)
def test_a_bad_field_is_named(served, fields, param, cause):
    status, reply = served.call("/v1/responses", {"input": "a", "stream": True, **fields})
    assert (status, reply["error"]["param"]) == (400, param) and cause in reply["error"]["message"]
