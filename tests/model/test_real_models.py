"""Real checkpoints against transformers in float32."""

import pytest
import torch
import transformers

from minivllm import LLM, SamplingParams
from tests.support.engine import generate_with_logits, logprob_error, oracle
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
TOKENS = 24


@pytest.fixture(scope="module", params=["gpt2", SMOL])
def expected(request):
    reference = oracle(request.param)
    tokenizer = transformers.AutoTokenizer.from_pretrained(request.param)
    prompts = [tokenizer(prompt).input_ids for prompt in PROMPTS]
    outputs = [
        reference.generate(torch.tensor([ids]), max_new_tokens=TOKENS, do_sample=False)[0].tolist()
        for ids in prompts
    ]
    return request.param, reference, tokenizer, list(zip(prompts, outputs, strict=True))


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [({}, 0.002), ({"precision": "fp32"}, 0.002), ({"backend": "reference"}, 0.002)],
    ids=["default", "fp32", "reference"],
)
def test_greedy_tokens_and_logprobs_equal_transformers(expected, settings, tolerance):
    model, reference, tokenizer, pairs = expected
    params = SamplingParams(max_tokens=TOKENS, temperature=0)
    results = generate_with_logits(LLM(model, **settings), PROMPTS, params)
    for (prompt, whole), (completion, logits) in zip(pairs, results, strict=True):
        assert completion.prompt_tokens == len(prompt)
        assert completion.token_ids == whole[len(prompt) :]
        assert completion.text == tokenizer.decode(completion.token_ids, skip_special_tokens=True)
        assert logprob_error(reference, prompt, completion, logits) < tolerance


def test_int16_arithmetic_keeps_the_greedy_tokens_and_their_logprobs(expected):
    model, reference, _, pairs = expected
    params = SamplingParams(max_tokens=TOKENS, temperature=0)
    results = generate_with_logits(LLM(model, arithmetic="int16"), PROMPTS, params)
    for (prompt, whole), (completion, logits) in zip(pairs, results, strict=True):
        assert completion.token_ids == whole[len(prompt) :]
        with torch.no_grad():
            exact = reference(torch.tensor([whole[:-1]])).logits[0, len(prompt) - 1 :]
        chosen = torch.tensor(completion.token_ids)[:, None]
        assert (logits.log_softmax(-1) - exact.log_softmax(-1)).gather(1, chosen).abs().max() < 0.02
