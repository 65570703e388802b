"""A model's replies to some prompts, each made alone, for other runs to match bit for bit."""

import torch

from minivllm import LLM, SamplingParams
from tests.support import tiny
from tests.support.engine import generate_with_logits


def unrelated(lengths):
    return [tiny.ids(length, seed=length) for length in lengths]


class Subject:
    def __init__(self, model, prompts, tokens, **settings):
        self.model, self.settings, self.prompts = model, settings, prompts
        self.params = [
            SamplingParams(max_tokens=tokens, seed=seed, top_p=0.95, ignore_eos=True)
            for seed in range(len(prompts))
        ]
        llm = self.load(prefix_cache_mb=0)
        pairs = zip(self.prompts, self.params, strict=True)
        self.alone = [generate_with_logits(llm, [prompt], params)[0] for prompt, params in pairs]

    def load(self, **settings):
        return LLM(self.model, **self.settings, **settings)

    def assert_same_together(self, llm):
        results = generate_with_logits(llm, self.prompts, self.params)
        for (expected, expected_logits), (completion, logits) in zip(
            self.alone, results, strict=True
        ):
            assert completion.token_ids == expected.token_ids
            assert torch.equal(logits.view(torch.int32), expected_logits.view(torch.int32))
        return [completion for completion, _ in results]
