"""Real checkpoints against transformers in float32."""

import functools

import pytest
import torch
import transformers

from minivllm import LLM, SamplingParams
from tests.support.engine import EXACT, generate_with_logits, oracle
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


class Judge:
    """A reply is transformers' greedy one if each token is its best after the tokens before."""

    def __init__(self, model):
        self.model, self.reference = model, oracle(model)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    @functools.cache  # noqa: B019
    @torch.no_grad()
    def logprobs(self, prompt, reply):
        ids = self.tokenizer(prompt).input_ids
        logits = self.reference(
            torch.tensor([[*ids, *reply[:-1]]]), logits_to_keep=len(reply)
        ).logits
        return len(ids), logits[0].log_softmax(-1)

    def errors(self, **settings):
        """Check the replies, and yield each one's tokens with the errors of all its logprobs."""
        results = generate_with_logits(LLM(self.model, **settings), PROMPTS, GREEDY)
        for prompt, (ours, logits) in zip(PROMPTS, results, strict=True):
            length, exact = self.logprobs(prompt, tuple(tokens := ours.token_ids))
            assert (ours.prompt_tokens, tokens) == (length, exact.argmax(-1).tolist())
            assert ours.text == self.tokenizer.decode(tokens, skip_special_tokens=True)
            assert self.tokenizer.eos_token_id not in tokens[:-1]
            assert len(tokens) == GREEDY.max_tokens or tokens[-1] == self.tokenizer.eos_token_id
            yield torch.tensor(tokens), (logits.log_softmax(-1) - exact).abs()


@pytest.fixture(scope="module", params=["gpt2", SMOL])
def judge(request):
    return Judge(request.param)


@pytest.mark.parametrize("settings", [EXACT, {"precision": "fp32"}], ids=str)
def test_greedy_tokens_and_logprobs_equal_transformers(judge, settings):
    for _, error in judge.errors(**settings):
        assert error.max() < 0.002


def test_int16_arithmetic_and_16_bit_kv_keep_the_greedy_tokens_and_their_logprobs(judge):
    for tokens, error in judge.errors(arithmetic="int16", kv_dtype="fp16"):
        assert error.gather(1, tokens[:, None]).max() < 0.02
