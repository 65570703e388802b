"""Look inside an in-process engine, and ask transformers the same questions."""

import torch
import transformers

from minivllm import SamplingParams


def greedy(count, **more):
    return SamplingParams(max_tokens=count, temperature=0, ignore_eos=True, **more)


def scheduler_of(llm):
    return llm._ring._stages["scheduler"]._replica.scheduler


def generate_with_logits(llm, prompts, params):
    """Each prompt's completion, with the logits that its tokens were drawn from."""
    worker, rows = llm._ring.worker, {}
    run = worker._run

    def spy(drawing):
        flight = run(drawing)
        for request, row in zip(drawing, worker.runner.logits(), strict=True):
            rows.setdefault(int(request.removeprefix("req-")), []).append(row)
        return flight

    worker._run = spy
    completions = llm.generate(prompts, params)
    del worker._run
    latest = sorted(rows)[-len(prompts) :]
    return [
        (completion, torch.stack(rows[number][: len(completion.token_ids)]))
        for completion, number in zip(completions, latest, strict=True)
    ]


def oracle(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


@torch.no_grad()
def logprob_error(reference, prompt, completion, logits):
    """The largest difference from transformers, over every token of the vocabulary."""
    whole = torch.tensor([prompt + completion.token_ids[:-1]])
    expected = reference(whole).logits[0, len(prompt) - 1 :]
    return float((logits.log_softmax(-1) - expected.log_softmax(-1)).abs().max())
