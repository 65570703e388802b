"""Serve a random checkpoint of Llama-3-8B's shape twice, and report the memory and the time.

usage: python -m tools.large_model FOLDER [flags for the server]

FOLDER gets 16 GB of checkpoint, if it has none, and the server's state.
"""

import contextlib
import json
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from tools.gpu.shapes import SHAPES
from tools.harness import serve, stream_all


def build(folder: Path) -> None:
    """A file for each tensor, so that the model is never in memory whole."""
    import torch
    import transformers
    from safetensors.torch import save_file

    from tools.gpu.model import save_tokenizer

    config = transformers.AutoConfig.for_model(**SHAPES["llama-3-8b"].config)
    with torch.device("meta"):
        empty = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    config.save_pretrained(folder)
    save_tokenizer(config.vocab_size, str(folder))
    places = {name: f"{name}.safetensors" for name in empty}
    for name, like in empty.items():
        weight = torch.empty(like.shape, dtype=torch.bfloat16).normal_(like.ndim == 1, 0.02)
        save_file({name: weight}, folder / places[name])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


@contextlib.contextmanager
def watching_memory() -> Iterator[list[int]]:
    """The resident bytes of all our children together, mapped files included."""
    samples = list[int]()
    over = threading.Event()

    def watch() -> None:
        while not over.wait(0.05):
            with contextlib.suppress(psutil.Error):
                children = psutil.Process().children(recursive=True)
                samples.append(sum(child.memory_info().rss for child in children))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield samples
    finally:
        over.set()


def measure(title: str, *flags: str) -> None:
    began = time.time()
    with watching_memory() as samples, serve(*flags) as server:
        ready = time.time() - began
        loading = max(samples)
        [solo] = stream_all(server.port, [(list(range(16)), 32)])
        stream_all(server.port, [(list(range(n, n + 64)), 16) for n in range(8)])
    rate = (len(solo.arrivals) - 1) / (solo.arrivals[-1] - solo.arrivals[0])
    print(
        f"{title}: ready in {ready:.0f} s, at most {loading / 1e9:.2f} GB until then and "
        f"{max(samples) / 1e9:.2f} GB while serving; {rate:.1f} tokens/s for one stream",
        flush=True,
    )


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    place = Path(sys.argv[1])
    if not (place / "model/model.safetensors.index.json").exists():
        build(place / "model")
    own = (f"--model={place / 'model'}", f"--state-dir={place / 'state'}", "--precision=int4")
    for start in ("first start", "second start"):
        measure(start, *own, *sys.argv[2:])
