"""Check LoRA on a real model, with random adapters: `python -m tools.lora_check`.

It compares logprobs with PEFT's, and times decode steps with four adapters against the base's.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from minivllm.kernels.batch import BLOCK_SIZE
from tests.support import tiny
from tests.support.adapters import Engine, logprob_error, save_adapter
from tests.support.engine import EXACT, oracle

ADAPTERS, RANK, SEQUENCES, CONTEXT = 4, 16, 32, 4 * BLOCK_SIZE
TEXT = "The lighthouse keeper wrote down the weather each morning, and then he made some tea. " * 3


def compare(model: str, folder: Path, base: torch.nn.Module, adapted: torch.nn.Module) -> None:
    tokens = transformers.AutoTokenizer.from_pretrained(model).encode(TEXT)
    for name, settings in (("float32 sums", EXACT), ("default settings", {})):
        engine = Engine(model, **settings)
        plain, ours = engine.logits([(tokens, 0), (tokens, engine.load(folder))])
        print(f"The largest difference in a logprob, with {name}:")
        print(f"  the adapter from PEFT's: {logprob_error(adapted, tokens, ours):.2g}")
        print(f"  the base from transformers': {logprob_error(base, tokens, plain):.2g}")
        print(f"  the base from PEFT's: {logprob_error(adapted, tokens, plain):.2g}")


def time_steps(model: str, folders: list[Path], rounds: int) -> None:
    """The kinds of step take turns, so that a change in the machine's load meets them alike."""
    engine = Engine(model, 8 * SEQUENCES, SEQUENCES, CONTEXT + BLOCK_SIZE)
    base = engine.loaded.runner  # bound before any adapter
    slots = list(map(engine.load, folders))
    engine.logits([(tiny.ids(CONTEXT, seed), 0) for seed in range(SEQUENCES)], 8)
    batch, runner = engine.loaded.batch, engine.loaded.runner
    kinds = {
        "none loaded": (base, [0]),
        "loaded, none used": (runner, [0]),
        "one used": (runner, slots[:1]),
        f"{len(slots)} used": (runner, slots),
    }
    seconds: dict[str, list[float]] = {name: [] for name in kinds}
    for _ in range(rounds):
        for name, (own, used) in kinds.items():
            batch.clear()
            for table, slot in zip(engine.tables, np.resize(used, SEQUENCES), strict=True):
                batch.add_decode(5, CONTEXT, table)
                batch.set_adapter(int(slot))
                batch.add_sample(0, 0, 1, 0)
            seconds[name] += [own.start().wait().seconds for _ in range(5)]
    medians = {name: statistics.median(each) for name, each in seconds.items()}
    for name, median in medians.items():
        print(f"{name}: {1000 * median:.1f} ms a step, {medians['none loaded'] / median:.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=tiny.SMOL)
    parser.add_argument("--rounds", type=int, default=20)
    arguments = parser.parse_args()
    base = oracle(arguments.model)
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, f"adapter{seed}") for seed in range(ADAPTERS)]
        for seed, folder in enumerate(folders):
            adapted = save_adapter(base, folder, seed, 0.02, r=RANK, lora_alpha=2 * RANK)
        compare(arguments.model, folders[-1], base, adapted)
        time_steps(arguments.model, folders, arguments.rounds)


if __name__ == "__main__":
    main()
