"""A server with a key, whose model thinks, drafts for itself, and calls tools as Hermes does."""

import json

import grpc
import openai
import pytest
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health_pb2, health_pb2_grpc

from minivllm.frontend.grpc.convert import load_service
from tests.support import scripted, sdk
from tests.support.scripted import CLOCK, WEATHER
from tests.support.server import Client, Server, eventually, free_port

KEY, PAGE = "sk-test-0123456789", "https://app.example"
TWO_CALLS = [
    *(
        "Let me look.",
        "<tool_call>",
        '\n{"name": "wea',
        'ther", "arguments": {"ci',
        'ty": "Oslo"}}\n',
    ),
    *("</tool_call>", "\n<tool", '_call>{"name": "weather", "arguments": {', '"city": "Li', 'ma"}'),
    "}</tool_call>",
]
THOUGHT = ["<think>", "\nWell, ", "why not.\n", "</think>", "\n\nGladly."]


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("hermes"), free_port()
    start, thinking = scripted.build(folder, scripted.THINKER, TWO_CALLS, THOUGHT)
    flags = [
        "--model",
        folder,
        "--served-model-name=m",
        "--speculation=draft",
        f"--draft-model={folder}",
        f"--grpc-port={port}",
        f"--cors-origins={PAGE}/",
    ]
    with Server(*flags, env={"MINIVLLM_API_KEY": KEY}) as server:
        server.grpc_port, server.headers = port, {"Authorization": f"bearer {KEY}"}
        server.ask = {
            "model": "m",
            "messages": [{"role": "user", "content": "?"}],
            "temperature": 0,
        }
        server.ask |= {"tools": [WEATHER, CLOCK], "logit_bias": start}
        server.thinking = {"logit_bias": thinking, "tools": []}
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as server.sdk:
            yield server.wait_until_ready()


def in_both_modes(keyed, **fields):
    """The content, the calls and the reason, which must not depend on streaming."""
    [choice] = sdk.chat(keyed.sdk, **keyed.ask | fields).choices
    calls = [
        (call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()
    ]
    parts = [chunk.choices[0] for chunk in sdk.chat_chunks(keyed.sdk, **keyed.ask | fields)]
    streamed, ids = [], set()
    for call in (call for part in parts for call in part.delta.tool_calls or ()):
        if call.index == len(streamed):
            streamed.append((call.function.name, ""))
            ids.add(call.id)
        streamed[call.index] = (
            streamed[call.index][0],
            streamed[call.index][1] + call.function.arguments,
        )
    content = "".join(part.delta.content or "" for part in parts) or None
    assert (content, streamed, parts[-1].finish_reason) == (
        choice.message.content,
        calls,
        choice.finish_reason,
    )
    assert len(ids - {None}) == len(calls)
    return content, calls, choice.finish_reason


def test_two_calls_after_some_text(keyed):
    calls = [("weather", '{"city": "Oslo"}'), ("weather", '{"city": "Lima"}')]
    assert in_both_modes(keyed) == ("Let me look.", calls, "tool_calls")
    assert in_both_modes(keyed, parallel_tool_calls=False) == (
        "Let me look.",
        calls[:1],
        "tool_calls",
    )
    with keyed.sdk.chat.completions.stream(**keyed.ask) as stream:  # the SDK's own joining
        joined = stream.get_final_completion().choices[0].message.tool_calls
    assert [(call.function.name, call.function.arguments) for call in joined] == calls


def test_a_call_cut_by_the_limit(keyed):
    calls = [("weather", '{"city": "Oslo"}'), ("weather", '{"city": "Li')]
    assert in_both_modes(keyed, max_tokens=9) == ("Let me look.", calls, "length")
    assert in_both_modes(keyed, max_tokens=3) == ("Let me look.", [], "length")


def test_none_reads_no_calls(keyed):
    content, calls, reason = in_both_modes(keyed, tool_choice="none")
    assert (calls, reason) == ([], "stop") and '"name": "weather"' in content


@pytest.mark.parametrize("choice", ["required", WEATHER], ids=["required", "named"])
def test_a_forced_call_follows_its_schema(keyed, choice):
    for seed in range(4):
        content, calls, reason = in_both_modes(
            keyed, tool_choice=choice, temperature=100, seed=seed
        )
        assert (content, reason) == (None, "tool_calls") and (
            choice == "required" or len(calls) == 1
        )
        for name, arguments in calls:
            allowed = [{}] if name == "clock" else [{"city": "Oslo"}, {"city": "Lima"}]
            assert json.loads(arguments) in allowed and (choice == "required" or name == "weather")


@pytest.mark.parametrize(
    "header", [None, "Bearer", "Bearer wrong", f"Basic {KEY}", KEY, "Bearer é"]
)
def test_only_health_needs_no_key(keyed, header):
    stranger = Client(keyed.port)
    stranger.headers = {"Authorization": header} if header else {}
    for path, body in [
        ("/generate", {"prompt": "My"}),
        ("/v1/models", None),
        ("/server/stats", None),
        ("/x", None),
    ]:
        status, reply = stranger.call(path, body)
        assert (status, reply["error"]["code"]) == (401, "invalid_api_key")
    assert stranger.healthy() and KEY not in keyed.log()


def test_grpc_takes_the_same_key(keyed):
    with grpc.insecure_channel(f"127.0.0.1:{keyed.grpc_port}") as channel:
        stats = channel.unary_unary("/minivllm.v1.Inference/Stats")
        assert b"workers" in stats(b"", metadata=[("authorization", f"Bearer {KEY}")])
        for metadata in ([], [("authorization", "Bearer wrong")]):
            with pytest.raises(grpc.RpcError) as caught:
                stats(b"", metadata=metadata)
            assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
        check = health_pb2_grpc.HealthStub(channel).Check
        eventually(lambda: check(health_pb2.HealthCheckRequest()).status == 1)


def test_only_a_listed_origin_may_read_replies(keyed):
    def allowed(origin, **more):
        asking = {
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "authorization",
        }
        with Client(keyed.port).open(
            "/chat", headers={"Origin": origin, **asking}, **more
        ) as response:
            return response.status, response.headers["access-control-allow-origin"]

    assert allowed(PAGE, method="OPTIONS") == (200, PAGE)
    assert allowed(PAGE, method="POST") == (401, PAGE)  # so that the page can show the error
    assert allowed("https://other.example", method="OPTIONS") == (403, None)


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"Origin": "https://other.example", "Content-Type": "text/plain"}, "origin_not_allowed"),
        ({"Origin": "null"}, "origin_not_allowed"),
        ({"Origin": "http://127.0.0.1:1"}, "origin_not_allowed"),
        (
            {"Host": "rebound.example:3000", "Origin": "http://rebound.example:3000"},
            "host_not_allowed",
        ),
        ({"Host": "localhost.other.example"}, "host_not_allowed"),
        ({"Host": "["}, "host_not_allowed"),
        ({"Host": "LocalHost:3000", "Origin": "http://localhost:3000"}, None),
        ({"Host": "[::1]:3000"}, None),
    ],
)
def test_no_foreign_page_can_drive_a_keyless_server(server, headers, code):
    status, reply = server.call("/tokenize", {"prompt": "a"}, headers=headers)
    assert (status, reply.get("error", {}).get("code")) == (403 if code else 200, code)


def test_reasoning_comes_apart_in_every_form(keyed):
    ask, right = keyed.ask | keyed.thinking, ("Well, why not.", "Gladly.")
    message = sdk.chat(keyed.sdk, **ask).choices[0].message
    assert (message.reasoning_content, message.content) == right
    deltas = [chunk.choices[0].delta.model_dump() for chunk in sdk.chat_chunks(keyed.sdk, **ask)]
    keys = ("reasoning_content", "content")
    assert tuple("".join(delta.get(key) or "" for delta in deltas) for key in keys) == right

    def prompt_tokens(**more):
        past = [*ask["messages"], {"role": "assistant", "content": "x", **more}, *ask["messages"]]
        return sdk.chat(keyed.sdk, **ask | {"messages": past}).usage.prompt_tokens

    assert prompt_tokens(reasoning_content="So.") > prompt_tokens()


def test_reasoning_comes_apart_over_grpc(keyed):
    method = load_service().methods_by_name["Chat"]
    asked, answer = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
    bias = {int(token): value for token, value in keyed.thinking["logit_bias"].items()}
    request = asked(messages=keyed.ask["messages"], options={"temperature": 0, "logit_bias": bias})
    with grpc.insecure_channel(f"127.0.0.1:{keyed.grpc_port}") as channel:
        chat = channel.unary_unary("/minivllm.v1.Inference/Chat", None, answer.FromString)
        reply = chat(request.SerializeToString(), metadata=[("authorization", f"Bearer {KEY}")])
    [choice] = reply.choices
    assert (choice.reasoning_content, choice.text) == ("Well, why not.", "Gladly.")


def test_speculation_is_in_the_statistics(keyed):
    sdk.chat(keyed.sdk, **keyed.ask)
    figures = keyed.settled()["speculation"]
    assert figures["acceptance_rate"] == 1 and figures["accepted_tokens"] and figures["speedup"] > 0
