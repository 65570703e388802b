import json

import ollama
import pytest

from tests.support import sdk
from tests.support.scripted import CLOCK, WEATHER

NDJSON = "application/x-ndjson"
QUESTION = {"role": "user", "content": "Weather?"}


@pytest.fixture(scope="module")
def api(served):
    with ollama.Client(served.url, headers=served.headers) as client:
        yield client


def test_a_streamed_tool_loop(served, api):
    ask = {"model": "m:latest", "tools": [WEATHER, CLOCK], "think": True}
    *parts, last = api.chat(**ask, messages=[QUESTION], options=served.begin["calls"], stream=True)
    said = ollama.Message(
        role="assistant",
        content="".join(part.message.content for part in parts),
        thinking="".join(part.message.thinking or "" for part in parts),
        tool_calls=[call for part in parts for call in part.message.tool_calls or ()],
    )
    assert said == api.chat(**ask, messages=[QUESTION], options=served.begin["calls"]).message
    assert (said.thinking, said.content, last.done_reason) == ("Hm, rain?", "Let me look.", "stop")
    calls = [(call.function.name, call.function.arguments) for call in said.tool_calls]
    assert calls == [("weather", {"city": "Oslo"}), ("clock", {})]
    assert last.total_duration >= last.prompt_eval_duration > 0 and last.eval_count == 14

    results = [{"role": "tool", "tool_name": name, "content": "wet"} for name, _ in calls]
    parts = api.chat(
        **ask, messages=[QUESTION, said, *results], options=served.begin["answer"], stream=True
    )
    assert "".join(part.message.content for part in parts) == "It is raining in Oslo."


def test_it_streams_lines_unless_told_not_to(served):
    with served.open("/api/generate", {"prompt": "a", "options": served.begin["answer"]}) as reply:
        assert reply.headers["content-type"] == NDJSON
        lines = list(map(json.loads, reply))
    assert [line["done"] for line in lines] == [False, False, False, True]
    for line in lines:
        sdk.typed(ollama.GenerateResponse, line)
        sdk.assert_described(served.document, "/api/generate", line, NDJSON)


def test_a_call_that_is_cut_is_left_out(served, api):
    options = served.begin["calls"] | {"num_predict": 8}
    reply = api.chat("m", [QUESTION], tools=[WEATHER], options=options)
    assert (reply.message.tool_calls, reply.done_reason) == (None, "length")


def test_generate(served, api):
    options = {
        "temperature": 0,
        "num_predict": 10**6,
        "num_ctx": 4096,
        "seed": -1,
        "stop": ["Oslo"],
    }
    assert api.generate("m", "It is ", raw=True, options=options).response == "raining in "
    counts = [
        api.generate("m", "a", system=system, options={"num_predict": 1}).prompt_eval_count
        for system in ("", "b")
    ]
    assert counts[1] == counts[0] + len("[system]b")
    assert api.generate("m").done_reason == api.chat("m").done_reason == "load"
    reply = api.generate(
        "m", "a", format={"enum": ["Lima"]}, options=served.begin["answer"], logprobs=True
    )
    assert reply.response == '"Lima"' and len(reply.logprobs) == reply.eval_count


def test_embed(served, api):
    [right] = served.call("/v1/embeddings", {"input": "My dog"})[1]["data"]
    assert api.embed("m", ["My dog", "a"]).embeddings[0] == right["embedding"]
    assert api.embeddings("m", "My dog").embedding == right["embedding"]
    assert api.embed("m").embeddings == []
    assert api.embed("m", "x" * 3000).prompt_eval_count == 2048
    with pytest.raises(ollama.ResponseError, match="too long"):
        api.embed("m", "x" * 3000, truncate=False)


def test_the_model_is_described(served, api):
    [listed], [running] = api.list().models, api.ps().models
    assert listed.model == running.model == "m:latest" and running.context_length == 2048
    shown = api.show(listed.model)
    assert {"completion", "tools", "thinking"} <= set(shown.capabilities)
    assert shown.modelinfo["llama.context_length"] == 2048 and "[assistant]" in shown.template
    assert served.call("/api/version")[1]["version"].count(".") == 2
    with pytest.raises(ollama.ResponseError, match="not served here"):
        api.show("other")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"options": {"temperature": -1}}, "options.temperature"),
        ({"options": {"mirostat": 2}}, "options.mirostat is not supported"),
        ({"images": ["aGk="]}, "this model cannot take images"),
        ({"raw": True, "images": ["aGk="]}, "images: a raw prompt"),
        ({"format": "yaml"}, "format: must be"),
        ({"think": 5}, "think: "),
        ({"raw": True, "system": "a"}, "system: "),
        ({"suffix": "a"}, "suffix is not supported"),
    ],
)
def test_a_bad_field_is_named(served, fields, cause):
    status, reply = served.call("/api/generate", {"prompt": "a", **fields})
    assert status == 400 and cause in reply["error"]
