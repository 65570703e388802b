"""Random adapters made by PEFT, and a worker's model driven with a slot for each sequence."""

import copy
import itertools
import warnings

import numpy as np
import peft
import torch

from minivllm import LLM
from minivllm.kernels.batch import BLOCK_SIZE
from minivllm.wire.messages import Adapter
from minivllm.worker.adapters import Adapters
from tests.support.engine import oracle

# PEFT's "all-linear" would add the experts and their routers, which are refused.
DENSE = r"(?!.*(router|experts|norm)).*(_proj\w*|_linear|c_attn|c_fc|dense|fc\d|w\d|input_gate)"


def save_adapter(base, folder, seed=0, deviation=0.1, **config):
    """Write an adapter for a transformers model to `folder`. Return PEFT's model with it."""
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        config = peft.LoraConfig(**{"r": 5, "lora_alpha": 7, "target_modules": DENSE} | config)
        model = peft.get_peft_model(copy.deepcopy(base), config).eval()
        for name, weight in model.named_parameters():
            if ".lora_" in name:
                weight.data.normal_(0, deviation)
        model.save_pretrained(folder)
    return model


class Engine:
    """A loaded model and its adapters, with no scheduler."""

    def __init__(self, model, rows=64, sequences=6, length=96, **settings):
        self.loaded = LLM(model, speculation="off", **settings)._ring.worker.loaded.main
        self.adapters = Adapters(self.loaded)
        blocks = sequences * length // BLOCK_SIZE
        self.tables = np.arange(blocks, dtype=np.int32).reshape(sequences, -1)
        groups = 1 + len(self.loaded.layout.sliding)
        self.loaded.init_kv_cache([blocks] * groups, rows, sequences, length)

    def load(self, folder):
        """Return its slot."""
        self.adapters.load(Adapter(folder.name, str(folder), folder.name))
        return self.adapters.slot(folder.name)

    def logits(self, sequences, chunk=9):
        """For each (tokens, slot), the logits after each chunk. They all share their steps."""
        batch, results = self.loaded.batch, [[] for _ in sequences]
        for start in range(0, max(len(tokens) for tokens, _ in sequences), chunk):
            batch.clear()
            running = [start < len(tokens) for tokens, _ in sequences]
            each = zip(sequences, self.tables, strict=False)
            for (tokens, slot), table in itertools.compress(each, running):
                batch.add_prefill(tokens[start : start + chunk], start, table)
                batch.set_adapter(slot)
                batch.add_sample(0, 0, 1, 0)
            self.loaded.runner.start().wait()
            owners = itertools.compress(results, running)
            for result, row in zip(owners, self.loaded.runner.logits(), strict=True):
                result.append(row)
        return list(map(torch.stack, results))


@torch.no_grad()
def logprob_error(reference, tokens, logits, chunk=9):
    ends = [*range(chunk - 1, len(tokens) - 1, chunk), len(tokens) - 1]
    expected = reference(torch.tensor([tokens])).logits[0, ends]
    return float((logits.log_softmax(-1) - expected.log_softmax(-1)).abs().max())


def build(model, folder, seed=0, **config):
    """Write a random adapter for the checkpoint `model`, and return its folder."""
    save_adapter(oracle(model), folder, seed, **config)
    return folder
