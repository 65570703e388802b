"""The crowd on transformers' continuous batching, with no server: `... peer SHAPE FOLDER`."""

import json
import os
import sys
import time
from typing import Any

import torch
import transformers

from tools.gpu.shapes import SHAPES, Shape

TIME_LIMIT = 60  # seconds


def finish(manager: Any, work: list[tuple[list[int], int]]) -> tuple[bool, float]:
    """Whether all of it was done in time, and the seconds that passed."""
    began, left = time.perf_counter(), {}
    for prompt, count in work:
        left[manager.add_request(prompt, max_new_tokens=count, eos_token_id=-1)] = count
    while left and time.perf_counter() - began < TIME_LIMIT:
        result = manager.get_result(timeout=0.5)
        if result is None and not manager.is_running():
            raise RuntimeError("transformers' generation thread has stopped")
        if result and (result.error or len(result.generated_tokens) != left.pop(result.request_id)):
            raise RuntimeError(f"transformers cut a reply short: {result.error}")
    return not left, time.perf_counter() - began


def main(shape: Shape, folder: str) -> None:
    on_gpu = torch.cuda.is_available()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).to(
        "cuda" if on_gpu else "cpu"
    )
    # On a GPU it has its own defaults. On a CPU those would take most of the machine's memory.
    limits = {} if on_gpu else {"num_blocks": 16, "max_batch_tokens": 64}
    with model.continuous_batching_context_manager(
        transformers.GenerationConfig(do_sample=False, eos_token_id=-1),
        continuous_batching_config=transformers.ContinuousBatchingConfig(**limits),
    ) as manager:
        finish(manager, [(prompt, 2) for prompt, _ in shape.work(seed=1)[:8]])
        finished, seconds = finish(manager, work := shape.work())
        figures = {
            # All the tokens are counted, so if it did not finish this is more than its true rate.
            "crowd_tokens_per_s": sum(count for _, count in work) / seconds,
            "finished": finished,
            "attention": model.config._attn_implementation,
        }
        print(json.dumps(figures), flush=True)
        os._exit(0)  # or it would first finish what is left


if __name__ == "__main__":
    main(SHAPES[sys.argv[1]], sys.argv[2])
