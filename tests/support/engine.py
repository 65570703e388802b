"""Look inside an in-process engine, and ask transformers the same questions."""

import functools
import itertools
import time

import torch
import transformers

from minivllm import LLM, SamplingParams
from minivllm.frontend.gateway import Gateway
from minivllm.settings import Settings
from minivllm.wire.messages import Admin, Exited, HangUp, ModelRunnerOutput, Stats
from tests.support.tiny import SMOL, ids

EXACT = {"arithmetic": "float32", "kv_dtype": "fp32"}  # for 16-bit weights on the CPU

_CHANGES = itertools.count()


def greedy(count, **more):
    return SamplingParams(max_tokens=count, temperature=0, ignore_eos=True, **more)


def request(name, prompt, params=None):
    params = params or SamplingParams()
    return params.to_request(name, [prompt], params.logprobs, params.echo)


def ready_gateway(send=lambda *_: None, clock=time.monotonic, **settings):
    gateway = Gateway(Settings(**settings), send, clock)
    gateway.handle(Stats(True, {}))
    return gateway


def change(llm, action, **fields):
    """An admin change, which only a server offers to users. Returns its answer or refusal."""
    ring, answers = llm._ring, []
    deliver = ring._deliver
    name_of_change = f"admin-{next(_CHANGES)}"

    def spy(receiver, message):
        if receiver == "frontend" and getattr(message, "id", None) == name_of_change:
            answers.append(message)
        deliver(receiver, message)

    ring._deliver = spy
    ring._mail.append(("scheduler", Admin(name_of_change, action, fields)))
    while not answers:
        ring._turn()
    del ring._deliver
    return answers[0]


def lose_worker(llm, after_steps):
    """Report the worker as dead in place of a step's result. The ring then makes a new one."""
    ring, name = llm._ring, llm._ring.worker.name
    deliver = ring._deliver

    def spy(receiver, message):
        late = isinstance(message, ModelRunnerOutput) and message.step > after_steps
        if late and message.worker == name:
            ring._for_worker.clear()
            message = Exited(name, "it was killed")
        if not isinstance(message, HangUp):
            deliver(receiver, message)

    ring._deliver = spy


def scheduler_of(llm):
    return llm._ring._stages["scheduler"].cluster.current.schedulers[0]


def generate_with_logits(llm, prompts, params):
    """Each prompt's completion, with the logits that its tokens were drawn from."""
    worker, rows = llm._ring.worker.model_runner, {}
    run = worker._run

    def spy(samples, collectors):
        pending, logits = run(samples, collectors), llm._ring.worker.loaded.main.runner.logits()
        for job, sample in samples.items():
            rows.setdefault(int(job.removeprefix("req-").removesuffix("/0")), []).append(
                logits[sample]
            )
        return pending

    worker._run = spy
    proposer, worker.proposer = worker.proposer, None  # the spy sees only plain samples
    completions = llm.generate(prompts, params)
    worker.proposer = proposer
    del worker._run
    latest = sorted(rows)[-len(prompts) :]
    return [
        (completion, torch.stack(rows[number][: len(completion.token_ids)]))
        for completion, number in zip(completions, latest, strict=True)
    ]


@functools.cache
def smol_oracle():
    return oracle(SMOL), transformers.AutoTokenizer.from_pretrained(SMOL)


def oracle(model, **options):
    """transformers' faster products for experts refuse odd sizes."""
    options = {"dtype": torch.float32, "experts_implementation": "eager"} | options
    return transformers.AutoModelForCausalLM.from_pretrained(model, **options)


@torch.no_grad()
def logprob_error(reference, prompt, completion, logits):
    """The largest difference from transformers, over every token of the vocabulary."""
    whole = torch.tensor([prompt + completion.token_ids[:-1]])
    expected = reference(whole).logits[0, len(prompt) - 1 :]
    return float((logits.log_softmax(-1) - expected.log_softmax(-1)).abs().max())


def worst_error(folder, reference, **settings):
    prompts = [ids(length, seed=length) for length in (1, 31, 150)]
    llm = LLM(folder, max_batch_tokens=37, **settings)
    results = generate_with_logits(llm, prompts, greedy(10))
    return max(logprob_error(reference, p, *r) for p, r in zip(prompts, results, strict=True))


@torch.no_grad()
def mean_error(folder, reference, **settings):
    """The mean difference from transformers, over every logprob at each step of three replies."""
    prompts = [ids(length, seed=length) for length in (5, 60, 150)]
    llm = LLM(folder, max_batch_tokens=37, **settings)
    results, errors = generate_with_logits(llm, prompts, greedy(10)), []
    for prompt, (reply, logits) in zip(prompts, results, strict=True):
        expected = reference(torch.tensor([prompt + reply.token_ids[:-1]])).logits[0, -10:]
        errors.append(logits.log_softmax(-1) - expected.log_softmax(-1))
    return float(torch.cat(errors).abs().mean())
