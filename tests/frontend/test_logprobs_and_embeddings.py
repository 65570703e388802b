"""Prompt logprobs, embeddings and token routes over HTTP, against transformers."""

import pytest
import torch
from openai.types import Completion, CreateEmbeddingResponse

from tests.support import sdk
from tests.support.engine import smol_oracle
from tests.support.server import events

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

TEXTS = ["Once upon a time, 🦩 flew.<|im_end|>", "A", "The cache keeps blocks of tokens. " * 12]


@pytest.fixture(scope="module")
def expected():
    """For each text: its ids, the logprobs after each, and its embedding."""
    (model, tokenizer), found = smol_oracle(), []
    for ids in tokenizer(TEXTS).input_ids:
        with torch.no_grad():
            hidden = model.model(torch.tensor([ids])).last_hidden_state[0]
            vector = torch.nn.functional.normalize(hidden.mean(0), dim=0).tolist()
            found.append((ids, model.lm_head(hidden).log_softmax(-1), vector))
    return found


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_prompt_logprobs_as_lm_eval_asks_for_them(client, expected, max_tokens):
    ask = {"model": "smol", "echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0}
    reply = client.completions.create(**ask, prompt=[ids for ids, *_ in expected])
    assert [choice.index for choice in reply.choices] == [0, 1, 2]
    for choice, text, (ids, exact, _) in zip(reply.choices, TEXTS, expected, strict=True):
        found, every = choice.logprobs, ids + [int(exact[-1].argmax())] * max_tokens
        assert found.token_logprobs[0] is found.top_logprobs[0] is None
        right = [float(exact[at, token]) for at, token in enumerate(every[1:])]
        assert found.token_logprobs[1:] == pytest.approx(right, abs=0.02)
        best = [max(top.values()) for top in found.top_logprobs[1:]]
        assert best == pytest.approx(exact.max(-1).values[: len(right)].tolist(), abs=0.02)
        assert choice.text.startswith(text) and choice.finish_reason == "length"
        for token, offset in zip(found.tokens, found.text_offset, strict=True):
            assert token.startswith("bytes:") or choice.text.startswith(token, offset)
    assert reply.usage.completion_tokens == 3 * max_tokens


def test_an_echo_streams_and_joins_to_the_plain_reply(client):
    ask = {"model": "smol", "prompt": TEXTS[2], "echo": True, "max_tokens": 3, "temperature": 0}
    plain = sdk.strictly(Completion, client.completions.with_raw_response.create(**ask).text)
    whole = client.completions.create(**ask, logprobs=2).choices[0]
    parts = [
        chunk.choices[0] for chunk in client.completions.create(**ask, logprobs=2, stream=True)
    ]
    assert "".join(part.text for part in parts) == whole.text == plain.choices[0].text
    assert [
        top for part in parts for top in part.logprobs.top_logprobs
    ] == whole.logprobs.top_logprobs


def test_each_of_several_prompts_gets_the_choices_that_it_gets_alone(client):
    def texts(prompt, n):
        ask = {"model": "smol", "max_tokens": 4, "seed": 1, "temperature": 2, "logprobs": 0}
        raw = client.completions.with_raw_response.create(**ask, prompt=prompt, n=n)
        return [choice.text for choice in sdk.strictly(Completion, raw.text).choices]

    alone = texts("One", 4)
    assert texts(["One", "Two", "One"], 2) == alone[:2] + texts("Two", 2) + alone[2:]


def test_embeddings_are_the_normalized_mean(client, server, expected):
    raw = client.embeddings.with_raw_response.create(
        model="smol", input=TEXTS, encoding_format="float"
    )
    plain = sdk.strictly(CreateEmbeddingResponse, raw.text)
    for item, (*_, vector) in zip(plain.data, expected, strict=True):
        assert item.embedding == pytest.approx(vector, abs=1e-3)
    assert plain.usage.prompt_tokens == sum(len(ids) for ids, *_ in expected)
    # The SDK asks for base64 by itself. Ids, a warm cache and other company change no bit.
    assert client.embeddings.create(model="smol", input=[e[0] for e in expected]).data == plain.data
    assert (
        server.call("/embeddings", {"input": TEXTS[2]})[1]["data"][0]["embedding"]
        == plain.data[2].embedding
    )
    short = client.embeddings.create(model="smol", input=TEXTS[0], dimensions=8).data[0].embedding
    cut = torch.tensor(plain.data[0].embedding[:8])
    assert short == pytest.approx((cut / cut.norm()).tolist(), abs=1e-6)


def test_a_large_reply_is_whole(client):
    data = client.embeddings.create(
        model="smol", input=["a", "b"] * 80, encoding_format="float"
    ).data
    assert [item.embedding for item in data] == [data[0].embedding, data[1].embedding] * 80


def test_tokenize_and_detokenize(server, expected):
    reply = server.call("/tokenize", {"prompt": TEXTS[0], "return_token_strs": True})[1]
    names = smol_oracle()[1].convert_ids_to_tokens(ids := expected[0][0])
    assert reply == {"count": len(ids), "max_model_len": 1024, "tokens": ids, "token_strs": names}
    assert server.call("/detokenize", {"tokens": ids})[1] == {"prompt": TEXTS[0]}
    long = server.call("/tokenize", {"prompt": "word " * 5000})[
        1
    ]  # past the context, and off the loop
    assert server.call("/detokenize", {"tokens": long["tokens"]})[1] == {"prompt": "word " * 5000}


def test_every_reply_is_as_the_openapi_document_says(server):
    document = server.call("/openapi.json")[1]
    common = {
        "max_tokens": 2,
        "n": 2,
        "logprobs": True,
        "top_logprobs": 1,
        "tokens": [5],
        "input": "a",
    }
    admin = {path for path, item in document["paths"].items() if "admin_key" in str(item)}
    assert admin == {path for path in document["paths"] if path.startswith("/admin/")} != set()
    for path, item in document["paths"].items():
        if path in admin or path == "/metrics" or "{id}" in path:  # not JSON; needs a response
            continue
        if path.endswith(("/rerank", "/classify")):  # test_scoring.py has a model for these
            continue
        body = common | (
            {"messages": [{"role": "user", "content": "a"}]}
            if "chat" in path
            else {"prompt": "a b", "echo": True}
        )
        if path.startswith(("/v1/responses", "/v1/messages", "/api/")):
            body = {"messages": [{"role": "user", "content": "a"}], "input": "a", "max_tokens": 2}
            body |= {"stream": False} | ({"prompt": "a"} if path.startswith("/api/") else {})
        status, reply = server.call(path.format(model="smol"), body if "post" in item else None)
        assert status == 200, (path, reply)
        sdk.assert_described(document, path, reply)
        if "text/event-stream" in str(item):
            with server.open(path, body | {"stream": True}) as response:
                for event in (each for each in events(response) if each != "[DONE]"):
                    sdk.assert_described(document, path, event, "text/event-stream")
    assert document["components"]["schemas"]["ChatBody"]["properties"]["n"]["maximum"] == 128
