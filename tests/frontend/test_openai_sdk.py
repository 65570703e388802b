"""The real SDK against the real processes, with transformers as the judge of the text."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.engine import smol_oracle
from tests.support.tiny import SMOL

# The SDK marks /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

STORY = {"model": "smol", "prompt": "Once upon a time", "temperature": 0, "max_tokens": 12}


@pytest.fixture(scope="module")
def story():
    model, tokenizer = smol_oracle()
    ids = tokenizer(STORY["prompt"], return_tensors="pt").input_ids
    reply = model.generate(ids, max_new_tokens=12, do_sample=False)[0, ids.shape[1] :]
    return ids[0].tolist(), tokenizer.decode(reply)


def test_a_completion_of_text_or_ids(client, story):
    ids, text = story
    for prompt in (STORY["prompt"], [STORY["prompt"]], ids, [ids]):
        raw = client.completions.with_raw_response.create(**STORY | {"prompt": prompt})
        reply = openai.types.Completion.model_validate_json(raw.text, strict=True)
        assert (reply.choices[0].text, reply.choices[0].finish_reason) == (text, "length")
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(ids), 12)
        assert (reply.model, reply.id) == ("smol", raw.headers["x-request-id"])


def test_a_stream_has_a_chunk_per_token_and_then_its_usage(client, story):
    *chunks, last = client.completions.create(
        **STORY, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == story[1]
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 11 + ["length"]
    assert (last.choices, last.usage.total_tokens) == ([], len(story[0]) + 12)
    assert not any(chunk.usage for chunk in chunks)


def test_a_stop_string_of_several_tokens(client, story):
    stop = story[1][9:24]
    chunks = list(client.completions.create(**STORY, stream=True, stop=[stop]))
    assert "".join(chunk.choices[0].text for chunk in chunks) == story[1][:9]
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_the_default_length_is_openais(client):
    reply = client.completions.create(model="smol", prompt="a", extra_body={"ignore_eos": True})
    assert reply.usage.completion_tokens == 16


def test_a_repeated_prompt_reports_its_cached_tokens(client):
    request = STORY | {"prompt": list(range(700, 770)), "max_tokens": 3}
    cold, warm = (client.completions.create(**request) for _ in range(2))
    assert [r.usage.prompt_tokens_details.cached_tokens for r in (cold, warm)] == [0, 64]
    assert cold.choices == warm.choices


def test_seeded_streams_are_the_same_alone_and_in_a_crowd(client):
    def sample(seed):
        request = STORY | {"temperature": 1, "top_p": 0.9, "seed": seed, "stream": True}
        return "".join(chunk.choices[0].text for chunk in client.completions.create(**request))

    with ThreadPoolExecutor(40) as pool:  # more than a batch
        crowd = list(pool.map(sample, range(40)))
    assert [sample(seed) for seed in (0, 17, 39)] == [crowd[0], crowd[17], crowd[39]]
    assert len(set(crowd)) > 30


def test_models(client):
    assert [model.id for model in client.models.list()] == ["smol"]
    assert client.models.retrieve(SMOL).id == "smol"
    assert client.completions.create(**STORY | {"model": SMOL.upper()}).model == "smol"
    with pytest.raises(openai.NotFoundError, match="use 'smol'"):
        client.completions.create(**STORY | {"model": "other"})


def test_an_over_long_prompt_is_a_400_before_any_event(client):
    with pytest.raises(openai.BadRequestError, match=r"1024.*1025") as caught:
        client.completions.create(**STORY | {"prompt": [5] * 1025}, stream=True)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "prompt")
