"""The models that are measured, and the work that they are given."""

import random
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Shape:
    config: dict[str, Any]  # for transformers
    dtype: str = "bfloat16"
    requests: int = 256
    lengths: tuple[int, int] = (100, 1024)  # of prompts, and of replies
    solo_tokens: int = 256
    flags: tuple[str, ...] = ()  # for the server

    def work(self, seed: int = 0) -> list[tuple[list[int], int]]:
        """(prompt, max_tokens) for each request of the crowd."""
        rng = random.Random(seed)
        ids = range(self.config["vocab_size"])
        return [
            (rng.choices(ids, k=rng.randint(*self.lengths)), rng.randint(*self.lengths))
            for _ in range(self.requests)
        ]


def _llama(layers: int, hidden: int, mlp: int, heads: tuple[int, int, int], **more: Any) -> Any:
    names = ("num_attention_heads", "num_key_value_heads", "head_dim")
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": mlp}
    common = {"model_type": "llama", "max_position_embeddings": 8192}
    return common | sizes | dict(zip(names, heads, strict=True)) | more


SHAPES = {
    "llama-3-8b": Shape(_llama(32, 4096, 14336, (32, 8, 128), vocab_size=128_256)),
    "gpt2": Shape(
        {"model_type": "gpt2", "vocab_size": 50_257},
        dtype="float32",
        lengths=(100, 512),
        flags=("--config", "configs/gpt2-small-gpu.toml"),
    ),
    "qwen3-0.6b": Shape(
        _llama(28, 1024, 3072, (16, 8, 128), vocab_size=151_936, tie_word_embeddings=True)
    ),
    # With no GPU, this takes the same programs through the interpreter.
    "tiny": Shape(
        _llama(1, 32, 64, (2, 1, 16), vocab_size=100),
        dtype="float16",
        requests=3,
        lengths=(2, 5),
        solo_tokens=3,
        flags=("--max-batch-size=4", "--max-batch-tokens=16"),
    ),
}
