"""A client generated from the .proto, as a user would make it, against the real processes."""

import contextlib
import importlib
import json
import sys
from unittest import mock

import grpc
import pytest
from google.protobuf import descriptor_pool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from grpc_tools import protoc

from minivllm.tap.listener import Tap
from minivllm.wire.folder import RunFolder
from minivllm.wire.messages import HIGH, LOW
from tests.support.scripted import WEATHER
from tests.support.server import ROOT, eventually

GREEDY = {"temperature": 0, "max_tokens": 6}
QUESTION = [{"role": "user", "content": "Weather in Lima?"}]


@pytest.fixture(scope="module")
def channel(server):
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as opened:
        yield opened


@pytest.fixture(scope="module")
def call(channel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stubs")
    outputs = [f"--python_out={folder}", f"--grpc_python_out={folder}"]
    assert protoc.main(["", f"-I{ROOT}/minivllm/frontend", *outputs, "minivllm.proto"]) == 0
    sys.path.append(str(folder))
    # Other tests put the server's own copy of the file into the default pool.
    with mock.patch.object(descriptor_pool, "Default", descriptor_pool.DescriptorPool):
        types = importlib.import_module("minivllm_pb2")
    stub = importlib.import_module("minivllm_pb2_grpc").InferenceStub(channel)
    return lambda name, **fields: getattr(stub, name)(
        getattr(types, f"{name.removesuffix('Stream')}Request")(**fields)
    )


def test_generate_agrees_with_http(server, call):
    options = {
        "max_tokens": 5,
        "seed": -4,
        "n": 2,
        "temperature": 1.5,
        "logit_bias": {260: 3},
        "presence_penalty": 1,
    }
    ask = {"prompt": ["One", "Two"], "echo": True, "options": options | {"top_logprobs": 0}}
    reply, right = (
        call("Generate", **ask),
        server.generate(["One", "Two"], **options, echo=True, logprobs=0),
    )
    assert [choice.text for choice in reply.choices] == [
        choice["text"] for choice in right["choices"]
    ]
    first, *entries = reply.choices[3].logprobs
    assert [None] + [s.logprob for s in entries] == right["choices"][3]["logprobs"][
        "token_logprobs"
    ]
    assert not first.HasField("logprob") and (reply.seed, reply.usage.prompt_tokens) == (-4, 2)

    *events, last = call("GenerateStream", **ask)
    texts = [
        "".join(e.choice.text for e in [*events, last] if e.choice.index == i) for i in range(4)
    ]
    assert texts == [choice.text for choice in reply.choices]
    assert last.usage == reply.usage and not any(event.HasField("usage") for event in events)


def test_chat_and_its_tools_agree_with_http(server, call):
    right = server.call("/chat", {"messages": QUESTION, **GREEDY})[1]["choices"][0]["message"]
    assert call("Chat", messages=QUESTION, options=GREEDY).choices[0].text == right["content"]
    tool = {"name": "weather", "parameters_json": json.dumps(WEATHER["function"]["parameters"])}
    ask = {
        "messages": QUESTION,
        "options": {"temperature": 0},
        "tools": [tool],
        "tool_name": "weather",
    }
    [whole] = call("Chat", **ask).choices[0].tool_calls
    parts = [part for event in call("ChatStream", **ask) for part in event.choice.tool_calls]
    assert (parts[0].name, "".join(part.arguments for part in parts)) == (
        whole.name,
        whole.arguments,
    )
    assert parts[0].id and json.loads(whole.arguments)["city"] in ("Lima", "Oslo")
    turns = [
        *QUESTION,
        {"role": "assistant", "tool_calls": [whole]},
        {"role": "tool", "content": "19"},
    ]
    assert call("Chat", messages=turns, options=GREEDY).choices[0].text


def test_embeddings_and_stats_agree_with_http(server, call):
    right = [
        item["embedding"]
        for item in server.call("/embeddings", {"input": [[5, 6], [7]]})[1]["data"]
    ]
    reply = call("Embed", input_ids=[{"ids": [5, 6]}, {"ids": [7]}])
    assert [list(embedding.values) for embedding in reply.embeddings] == right
    stats = call("Stats")
    assert (stats.status, json.loads(stats.json)["workers"]) == ("ok", server.stats()["workers"])


def test_a_priority_reaches_the_scheduler(server, call):
    seen = set()

    def both_seen():
        call("Generate", prompt=["a"], options={"max_tokens": 1, "priority": "high"})
        call("Embed", input=["a"], priority="low")
        admitted = [each.message for each in tap.take() if each.type == "Admit"]
        seen.update(
            (bool(each.shared.dimensions), each.priority) for a in admitted for each in a.requests
        )
        return len(seen) > 1

    with contextlib.closing(Tap(RunFolder(server.port))) as tap:
        eventually(both_seen)
    assert seen == {(False, HIGH), (True, LOW)}


@pytest.mark.parametrize("method", ["Generate", "GenerateStream"])
@pytest.mark.parametrize(
    ("fields", "status", "code", "param"),
    [
        ({}, "INVALID_ARGUMENT", "missing_parameter", "prompt"),
        ({"prompt": ["a"], "options": {"n": 129}}, "INVALID_ARGUMENT", "invalid_value", "n"),
        (
            {"prompt_ids": [{"ids": [5] * 1025}]},
            "INVALID_ARGUMENT",
            "context_length_exceeded",
            "prompt",
        ),
        ({"prompt": ["a"], "model": "other"}, "NOT_FOUND", "model_not_found", "model"),
        ({"prompt": ["a" * (9 << 20)]}, "RESOURCE_EXHAUSTED", None, None),
    ],
    ids=["missing", "range", "context", "model", "size"],
)
def test_errors_are_those_of_http(call, method, fields, status, code, param):
    with pytest.raises(grpc.RpcError) as caught:
        next(call(method, **fields))
    details = dict(caught.value.trailing_metadata())
    assert (caught.value.code().name, details.get("code"), details.get("param")) == (
        status,
        code,
        param,
    )


def test_cancelling_frees_the_work(server, call):
    before = server.settled()["totals"]["generated_tokens"]
    stream = call(
        "GenerateStream", prompt=["a"], options={"max_tokens": 1000, "ignore_eos": True, "n": 2}
    )
    next(stream)
    stream.cancel()
    stats = server.settled()
    assert (
        stats["totals"]["generated_tokens"] - before < 1000 and not stats["cache"]["active_blocks"]
    )


def test_health_and_reflection(channel):
    ask = health_pb2.HealthCheckRequest(service="minivllm.v1.Inference")
    assert (
        health_pb2_grpc.HealthStub(channel).Check(ask).status
        == health_pb2.HealthCheckResponse.SERVING
    )
    reflected = ProtoReflectionDescriptorDatabase(channel)
    assert {"minivllm.v1.Inference", "grpc.health.v1.Health"} <= set(reflected.get_services())
    [service] = reflected.FindFileContainingSymbol("minivllm.v1.Inference").service
    assert "ChatStream" in [method.name for method in service.method]
