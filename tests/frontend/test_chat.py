"""Chat through the real SDK and the real processes."""

import json
import subprocess
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from tests.support import sdk
from tests.support.engine import smol_oracle
from tests.support.scripted import WEATHER
from tests.support.server import BIN, events, free_port

TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "My name is Ada."},
    {"role": "assistant", "content": "Hello, Ada."},
    {"role": "user", "content": "What is my name?"},
]
ASK = {"model": "smol", "messages": TURNS, "temperature": 0, "max_completion_tokens": 20}


@pytest.fixture(scope="module")
def expected():
    model, tokenizer = smol_oracle()
    inputs = tokenizer.apply_chat_template(TURNS, add_generation_prompt=True, return_tensors="pt")
    prompt = inputs["input_ids"][0].tolist()
    reply = model.generate(**inputs, max_new_tokens=20, do_sample=False)[0, len(prompt) :]
    return prompt, tokenizer.decode(reply, skip_special_tokens=True)


def test_a_conversation_gets_transformers_reply(client, server, expected):
    reply = sdk.chat(client, **ASK)
    assert (reply.usage.prompt_tokens, reply.choices[0].message.content) == (
        len(expected[0]),
        expected[1],
    )
    native = server.call("/chat", ASK | {"model": None})[1]
    assert native["choices"][0]["message"] == {"role": "assistant", "content": expected[1]}
    with server.open("/chat", ASK, {"Accept": "text/event-stream"}) as response:
        assert "".join(event["token"] for event in events(response)) == expected[1]


def test_a_stream_has_no_role_only_chunk_and_ends_with_its_usage(client, expected):
    *chunks, last = sdk.chat_chunks(client, **ASK, stream_options={"include_usage": True})
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert "".join(delta.content for delta in deltas) == expected[1]
    assert deltas[0].content and [delta.role for delta in deltas[:2]] == ["assistant", None]
    assert (last.choices, last.usage.completion_tokens) == ([], len(chunks))
    assert not any(chunk.usage for chunk in chunks)


def test_usage_on_every_chunk(client, expected):
    chunks = sdk.chat_chunks(client, **ASK, stream_options={"continuous_usage_stats": True})
    counts = [(chunk.usage.prompt_tokens, chunk.usage.completion_tokens) for chunk in chunks]
    assert counts == [(len(expected[0]), made + 1) for made in range(len(chunks))]


def test_parts_the_developer_role_and_nulls_give_the_same_prompt(server, client, expected):
    varied = [
        turn | {"content": [{"type": "text", "text": turn["content"]}], "name": None}
        for turn in TURNS
    ]
    varied[0]["role"] = "developer"
    assert server.call("/tokenize", {"messages": varied})[1]["tokens"] == expected[0]
    reply = sdk.chat(client, **ASK | {"messages": varied}, stop=None, user="x", store=False)
    assert reply.choices[0].message.content == expected[1]


def test_n_choices_differ_repeat_and_stream_apart(client):
    ask = ASK | {"temperature": 1.5, "seed": 3, "max_completion_tokens": 8, "stop": ["a"], "n": 3}
    reply, texts = sdk.chat(client, **ask), ["", "", ""]
    for chunk in (chunks := sdk.chat_chunks(client, **ask)):
        texts[chunk.choices[0].index] += chunk.choices[0].delta.content
    assert texts == [choice.message.content for choice in reply.choices] and len(set(texts)) > 1
    assert sum(chunk.choices[0].finish_reason is not None for chunk in chunks) == 3
    alone = sdk.chat(client, **ask | {"n": 1})
    assert alone.choices[0] == reply.choices[0]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        alone.usage.prompt_tokens,
        len(chunks),
    )


def test_logprobs_carry_the_bytes_of_half_a_character(client):
    half = smol_oracle()[1]("🦩").input_ids[0]
    ask = ASK | {
        "logit_bias": {half: 100},
        "max_completion_tokens": 2,
        "logprobs": True,
        "top_logprobs": 3,
    }
    entries = sdk.chat(client, **ask).choices[0].logprobs.content
    assert "🦩".encode().startswith(token_bytes := bytes(entries[0].bytes)) and len(token_bytes) < 4
    assert entries[0].token.startswith(r"bytes:\xf0") and len(entries[0].top_logprobs) == 3
    assert (
        entries[0].logprob < entries[0].top_logprobs[2].logprob
    )  # the model's own, not the biased
    assert [c.choices[0].logprobs.content[0] for c in sdk.chat_chunks(client, **ask)] == entries


def test_dropping_the_oldest_turns_is_opt_in(client):
    long = [TURNS[0], {"role": "user", "content": "word " * 1100}, TURNS[2], *TURNS[1:]]
    with pytest.raises(openai.BadRequestError) as caught:
        sdk.chat(client, **ASK | {"messages": long})
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "messages")
    reply = sdk.chat(client, **ASK | {"messages": long}, extra_body={"truncation": "auto"})
    assert (reply.choices, reply.dropped_messages) == (sdk.chat(client, **ASK).choices, 2)


def test_the_sdk_parses_structured_output(client):
    class Pet(pydantic.BaseModel):
        kind: Literal["cat", "dog"]
        age: int = pydantic.Field(ge=0, le=30)

    ask = ASK | {"max_completion_tokens": 40}
    assert isinstance(
        client.chat.completions.parse(**ask, response_format=Pet).choices[0].message.parsed, Pet
    )


def test_a_model_whose_template_has_no_tools_is_told_of_them_and_calls_one(client, server):
    ask = ASK | {
        "messages": [{"role": "user", "content": "Weather in Lima?"}],
        "max_completion_tokens": 60,
    }
    [choice] = sdk.chat(client, **ask, tools=[WEATHER], tool_choice=WEATHER).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.function.name == "weather"
    jsonschema.validate(json.loads(call.function.arguments), WEATHER["function"]["parameters"])
    result = {"role": "tool", "tool_call_id": call.id, "content": "19 degrees"}
    turns = [*ask["messages"], choice.message.model_dump(), result]
    tokens = server.call("/tokenize", {"messages": turns, "tools": [WEATHER]})[1]["tokens"]
    prompt = server.call("/detokenize", {"tokens": tokens})[1]["prompt"]
    assert (
        "in °C" in prompt
        and f'"arguments": {call.function.arguments}' in prompt
        and "19 degrees" in prompt
    )
    assert "None" not in prompt


def test_the_terminal_client_keeps_the_conversation(server, client):
    command = [
        BIN / "minivllm",
        "chat",
        "--temperature=0",
        "--max-tokens=20",
        "--system",
        "Be brief.",
    ]
    typed = "My name is Ada.\r\n\nWhat is my name?\n/clear\nMy name is Ada.\n"
    result = subprocess.run(
        [*command, f"--port={server.port}"], input=typed, capture_output=True, text=True
    )
    first = sdk.chat(client, **ASK | {"messages": TURNS[:2]}).choices[0].message.content
    turns = [*TURNS[:2], {"role": "assistant", "content": first}, TURNS[3]]
    second = sdk.chat(client, **ASK | {"messages": turns}).choices[0].message.content
    assert (result.returncode, result.stdout) == (0, f"{first}\n{second}\n{first}\n")
    result = subprocess.run([*command, f"--port={free_port()}"], capture_output=True, text=True)
    assert result.returncode == 1 and "is `minivllm serve` running?" in result.stderr
