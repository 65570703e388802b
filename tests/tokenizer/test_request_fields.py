"""Other servers' fields change the prompt or the output as those servers document."""

import re

import pytest

from minivllm import LLM, RequestError
from minivllm.api.bodies import CompletionBody
from minivllm.api.endpoints import new_request_id
from minivllm.api.pooling import EmbeddingBody
from tests.support import tiny


@pytest.fixture(scope="module")
def llm(tiny_llama):
    return LLM(tiny_llama, max_model_len=64)


def reply(llm, prompt="My dog", **fields):
    body = CompletionBody.check({"prompt": prompt, "max_tokens": 20, "seed": 0} | fields)
    return llm._run([body.message(new_request_id())])[0][1]


@pytest.mark.parametrize("temperature", [0, 1, 100])
def test_only_allowed_tokens_are_written(llm, temperature):
    tokens = reply(llm, allowed_token_ids=[270, 271], temperature=temperature).tokens
    assert len(tokens) == 20 and set(tokens) <= {270, 271}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"allowed_token_ids": [tiny.VOCAB_SIZE]}, "outside the vocabulary"),
        ({"allowed_token_ids": [tiny.VOCAB_SIZE - 1]}, "has none of them"),
        ({"allowed_token_ids": [5], "guided_regex": "a"}, "cannot be combined"),
        ({"stop_token_ids": [tiny.VOCAB_SIZE]}, "outside the vocabulary"),
        ({"guided_regex": "("}, "cannot be enforced"),
        ({"grammar": "root ::= ("}, "neither GBNF nor Lark"),
        ({"grammar": "start: nowhere"}, "nowhere"),
    ],
)
def test_what_cannot_be_honoured_is_refused(llm, fields, cause):
    with pytest.raises(RequestError, match=cause):
        reply(llm, **fields)


def test_special_tokens_are_added_and_skipped_as_asked(llm):
    assert (
        reply(llm, add_special_tokens=False).finish.prompt_tokens
        == reply(llm).finish.prompt_tokens - 1
    )
    forced = {"logit_bias": {1: 100}, "max_tokens": 2}
    assert reply(llm, **forced).text == ""
    assert reply(llm, **forced, skip_special_tokens=False).text == "<s><s>"


def test_stop_tokens_and_a_stop_string_that_stays(llm):
    letters = {"allowed_token_ids": list(range(260, 286))}
    free = reply(llm, **letters)
    stopped = reply(llm, **letters, stop_token_ids=[free.tokens[3]])
    assert stopped.tokens == free.tokens[: free.tokens.index(free.tokens[3]) + 1]
    stop = free.text[4:6]
    kept = reply(llm, **letters, stop=stop, include_stop_str_in_output=True)
    assert kept.text == free.text.partition(stop)[0] + stop


def test_the_repetition_penalty_sees_only_its_window(llm):
    def tokens(window):
        biases = dict.fromkeys((270, 271, 272, 273), 30)
        fields = {"temperature": 0, "repeat_penalty": 100, "repeat_last_n": window}
        return reply(llm, **fields, logit_bias=biases).tokens

    plain = reply(llm, temperature=0, logit_bias=dict.fromkeys((270, 271, 272, 273), 30))
    assert tokens(0) == plain.tokens != tokens(2) != tokens(-1) == tokens(64)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_regex": r"\d{2}/[a-c]+!"}, r"[0-9]{2}/[a-c]+!"),
        ({"guided_choice": ["yes", 'no "é"', "yes!"]}, 'yes!?|no "é"'),
        ({"grammar": 'root ::= "a" digit{2}\ndigit ::= [0-9]'}, "a[0-9]{2}"),
        ({"guided_grammar": 'start: "(" start? ")" | "x"'}, r"\(*x?\)*"),
    ],
)
def test_regexes_choices_and_grammars(llm, fields, pattern):
    texts = [reply(llm, **fields, seed=seed, temperature=100).text for seed in range(8)]
    assert all(re.fullmatch(pattern, text) for text in texts) and len(set(texts)) > 1


def test_an_input_that_is_too_long_is_cut_only_if_asked(llm):
    request = EmbeddingBody.check({"input": "My dog " * 99}).message("long")
    assert next(llm._ring.gather([request]))[1].code == "context_length_exceeded"
    request.pooling.truncate = True
    [(_, [cut])] = llm._ring.gather([request])
    assert cut.vector() == llm.embed(tiny.tokenizer()("My dog " * 99).input_ids[:64])[0]
