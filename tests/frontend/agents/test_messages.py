import anthropic
import pytest
from anthropic.types import Message, ModelInfo, RawMessageStreamEvent

from tests.support import sdk
from tests.support.scripted import WEATHER
from tests.support.server import events

TOOLS = [
    {"name": "weather", "input_schema": WEATHER["function"]["parameters"]},
    {"name": "clock", "input_schema": {"type": "object"}, "cache_control": {"type": "ephemeral"}},
    {"type": "web_search_20250305", "name": "web_search"},
]
QUESTION = {"role": "user", "content": "Weather?"}
ASK = {"model": "claude-sonnet-4-5", "max_tokens": 32000, "messages": [QUESTION]}


@pytest.fixture(scope="module")
def api(served):
    options = {"base_url": served.url, "api_key": served.key, "max_retries": 0, "timeout": 60}
    with anthropic.Anthropic(**options) as client:
        yield client


def in_both_modes(served, script, **fields):
    body = ASK | served.begin[script] | fields
    status, whole = served.call("/v1/messages?beta=true", body)
    assert status == 200, whole
    sdk.assert_described(served.document, "/v1/messages", whole)
    with served.open("/v1/messages", body | {"stream": True}) as response:
        stream = [sdk.typed(RawMessageStreamEvent, event) for event in events(response)]
    assert (stream[0].type, stream[-1].type) == ("message_start", "message_stop")
    assert stream[-2].delta.stop_reason == whole["stop_reason"]
    starts = [event.content_block.type for event in stream if event.type == "content_block_start"]
    assert starts == [block["type"] for block in whole["content"]]
    return sdk.typed(Message, whole)


def test_a_streamed_tool_loop(served, api):
    ask = ASK | {"tools": TOOLS, "system": "Be brief.", "thinking": {"type": "adaptive"}}
    with api.messages.stream(**ask, extra_body=served.begin["calls"]) as stream:
        first = stream.get_final_message()
    thought, text, *calls = first.content
    assert (thought.thinking, text.text, first.stop_reason) == (
        "Hm, rain?",
        "Let me look.",
        "tool_use",
    )
    assert [(c.name, c.input) for c in calls] == [("weather", {"city": "Oslo"}), ("clock", {})]

    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "wet"} for call in calls]
    ask["messages"] = [
        QUESTION,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": results},
    ]
    with api.messages.stream(**ask, extra_body=served.begin["answer"]) as stream:
        started = next(stream).message.usage.cache_read_input_tokens
        second = stream.get_final_message()
    assert (second.content[0].text, second.stop_reason) == ("It is raining in Oslo.", "end_turn")
    assert second.usage.cache_read_input_tokens == started > 0
    del ask["max_tokens"]
    assert api.messages.count_tokens(**ask).input_tokens == second.usage.input_tokens + started


def test_a_stop_sequence_is_reported(served):
    reply = in_both_modes(served, "answer", stop_sequences=["snow", "rain"])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (
        "It is ",
        "stop_sequence",
        "rain",
    )


def test_a_call_that_is_cut_still_has_an_object(served):
    reply = in_both_modes(served, "calls", tools=TOOLS, max_tokens=8)
    assert (reply.stop_reason, reply.content[-1].input) == ("max_tokens", {})


def test_a_last_assistant_message_is_continued(served):
    prefill = [QUESTION, {"role": "assistant", "content": "It is raining"}]
    reply = in_both_modes(served, "answer", messages=prefill, logit_bias={})
    assert reply.content[0].text == " in Oslo."


def test_omitted_thinking_comes_back_in_its_signature(served, api):
    def count(display):
        reply = in_both_modes(served, "calls", thinking={"type": "adaptive", "display": display})
        assert bool(reply.content[0].thinking) == (display == "summarized")
        past = [QUESTION, {"role": "assistant", "content": reply.content}, QUESTION]
        return api.messages.count_tokens(model="m", messages=past).input_tokens

    assert count("omitted") == count("summarized")


def test_structured_output(served):
    config = {"format": {"type": "json_schema", "schema": {"enum": ["Lima"]}}}
    assert in_both_modes(served, "answer", output_config=config).content[-1].text == '"Lima"'


def test_models_are_in_anthropics_shape_for_its_clients(served, api):
    [listed] = api.models.list()
    assert listed == api.models.retrieve("haiku")
    card = served.call("/v1/models/m", headers={"anthropic-version": "2023-06-01"})[1]
    assert (sdk.typed(ModelInfo, card).id, listed.max_input_tokens) == ("m", 2048)
    assert served.call("/v1/chat/completions", ASK)[0] == 404  # Claude's names are for Messages


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"max_tokens": None}, "max_tokens is required"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            "messages[0].content[0].source is required",
        ),
        (
            {"messages": [{"role": "user", "content": [{"type": "thinking"}]}]},
            "cannot have a thinking block",
        ),
        ({"messages": [{"role": "user", "content": "x" * 3000}]}, "prompt is too long"),
        ({"system": [{"type": "text"}]}, "system[0].text is required"),
        ({"tool_choice": {"type": "tool"}}, "needs a name"),
        ({"stop_sequences": [""]}, "stop_sequences[0]"),
    ],
)
def test_a_bad_field_is_named(served, fields, cause):
    status, reply = served.call("/v1/messages", ASK | {"stream": True} | fields)
    assert (status, reply["error"]["type"]) == (400, "invalid_request_error")
    assert cause in reply["error"]["message"]
