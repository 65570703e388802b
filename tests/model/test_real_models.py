"""Real checkpoints against transformers in float32."""

import pytest
import torch
import transformers

from minivllm import LLM, SamplingParams
from tests.support.engine import generate_with_logits, oracle
from tests.support.tiny import SMOL

PROMPTS = [
    "Once upon a time",
    "The",
    "def fibonacci(n):\n    ",
    "Q: What is 17 times 23?\nA:",
    "La capitale de la France est",
    "今天天气很好，我们去",  # noqa: RUF001
    "Party time 🎉🎉 and then",
    '{"name": "Widget", "sizes": [1, 2,',
    "<|im_start|>user\nSay hello.<|im_end|>\n<|im_start|>assistant\n",
    "A key-value cache stores what attention has already computed. " * 28 + "In short,",
]
GREEDY = SamplingParams(max_tokens=24, temperature=0)


@pytest.fixture(scope="module", params=["gpt2", SMOL])
def expected(request):
    """For each prompt: its length, the greedy reply's tokens and text, and every logprob."""
    reference, replies = oracle(request.param), []
    tokenizer = transformers.AutoTokenizer.from_pretrained(request.param)
    for prompt in PROMPTS:
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        output = reference.generate(
            ids,
            max_new_tokens=GREEDY.max_tokens,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        tokens = output.sequences[0, ids.shape[1] :].tolist()
        text = tokenizer.decode(tokens, skip_special_tokens=True)
        replies.append((ids.shape[1], tokens, text, torch.cat(output.logits).log_softmax(-1)))
    return request.param, replies


def errors(expected, **settings):
    """Check the replies, and yield each one's tokens with the errors of all its logprobs."""
    model, replies = expected
    results = generate_with_logits(LLM(model, **settings), PROMPTS, GREEDY)
    for (*reply, exact), (ours, logits) in zip(replies, results, strict=True):
        assert [ours.prompt_tokens, ours.token_ids, ours.text] == reply
        yield torch.tensor(ours.token_ids), (logits.log_softmax(-1) - exact).abs()


@pytest.mark.parametrize("precision", ["auto", "fp32"])
def test_greedy_tokens_and_logprobs_equal_transformers(expected, precision):
    for _, error in errors(expected, precision=precision):
        assert error.max() < 0.002


def test_int16_arithmetic_keeps_the_greedy_tokens_and_their_logprobs(expected):
    for tokens, error in errors(expected, arithmetic="int16"):
        assert error.gather(1, tokens[:, None]).max() < 0.02
