"""Build a random checkpoint, and compare it with transformers: `... model SHAPE FOLDER`."""

import gc
import json
import sys

import tokenizers
import torch
import transformers

from minivllm import LLM
from tests.support.engine import generate_with_logits, greedy
from tools.gpu.shapes import SHAPES, Shape

PLACE = "cuda" if torch.cuda.is_available() else "cpu"
LEAST_ALLOWED = 1e-3


def build(shape: Shape, folder: str) -> transformers.PreTrainedModel:
    config = transformers.AutoConfig.for_model(**shape.config, bos_token_id=0, eos_token_id=0)
    torch.manual_seed(0)
    with torch.device(PLACE):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=getattr(torch, shape.dtype)
        )
    for weight in model.parameters():
        if weight.ndim == 1:  # norms start as ones and biases as zeros, which would hide mistakes
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder, max_shard_size="4GB")
    save_tokenizer(config.vocab_size, folder)
    return model.eval()


def save_tokenizer(size: int, folder: str) -> None:
    words = {f"w{token}": token for token in range(size)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


@torch.no_grad()
def logprobs(
    model: transformers.PreTrainedModel, texts: list[list[int]], last: int
) -> torch.Tensor:
    rows = [model(torch.tensor([ids], device=PLACE)).logits[0, -last:] for ids in texts]
    return torch.cat(rows).float().log_softmax(-1).cpu()


def main(shape: Shape, folder: str) -> None:
    """We may be twice as far from transformers' float32 as its own narrow arithmetic is."""
    model, count = build(shape, folder), min(16, shape.solo_tokens)
    prompts, rows = [prompt for prompt, _ in shape.work()[:3]], 2 * shape.lengths[1]
    llm = LLM(folder, device="cuda", kv_cache_tokens=8192, max_batch_size=4, max_batch_tokens=rows)
    results = generate_with_logits(llm, prompts, greedy(count))
    if failed := llm._ring.worker.loaded.failed_checks:
        sys.exit(f"the self-check replaced {failed}")
    del llm
    gc.collect()
    texts = [p + c.token_ids[:-1] for p, (c, _) in zip(prompts, results, strict=True)]
    ours = torch.cat([logits for _, logits in results]).log_softmax(-1)
    narrow, exact = logprobs(model, texts, count), logprobs(model.float(), texts, count)
    error, theirs = (float((each - exact).abs().mean()) for each in (ours, narrow))
    if not error <= max(2 * theirs, LEAST_ALLOWED):
        sys.exit(f"our logprobs are off by {error} on average, and transformers' by {theirs}")
    print(json.dumps({"mean_logprob_error": error, "transformers_mean_logprob_error": theirs}))


if __name__ == "__main__":
    main(SHAPES[sys.argv[1]], sys.argv[2])
