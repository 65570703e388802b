"""Compare this checkout's tokens, logprobs and embeddings with another's, to the bit.

    git worktree add ../release 3bfb6fe
    python -m tools.same_bits ../release

Each native family runs as a tiny random checkpoint, and `--models` adds real ones. Both sides
use float32 arithmetic and KV, as the first release did by default.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parents[1]
FAMILIES = ("gpt2", "llama", "mistral", "qwen2", "qwen3", "phi", "gemma3_text", "gemma3")
VARIANTS: dict[str, dict[str, Any]] = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "phi": {"qk_layernorm": True, "tie_word_embeddings": True},
}
PRECISIONS = [{"precision": name} for name in ("bf16", "fp16", "int8", "int4")]
OTHER_SETTINGS = [{}, {"arithmetic": "int16"}, {"speculation": "ngram"}]


def results(model: str, settings: dict[str, Any]) -> Any:
    """Run one case through the public API, which both checkouts have."""
    from minivllm import LLM, SamplingParams
    from minivllm.settings import EngineSettings

    if "kv_dtype" in EngineSettings.model_fields:  # ask for the first release's arithmetic
        floats = settings.get("precision") not in ("int8", "int4")
        settings = {"kv_dtype": "fp32", "arithmetic": "float32" if floats else "auto"} | settings
    llm = LLM(model, device="cpu", max_batch_tokens=37, log_level="error", **settings)
    prompts = [[3 + (7 * at + length) % 290 for at in range(length)] for length in (1, 31, 150)]
    shared = {"max_tokens": 24, "ignore_eos": True, "logprobs": 5}
    greedy = SamplingParams(**shared, temperature=0, echo=True)
    sampled = SamplingParams(**shared, seed=1, top_k=40, top_p=0.9, repetition_penalty=1.1)
    completions = llm.generate(prompts, greedy) + llm.generate(prompts, sampled)
    logprobs = [[(each.logprob, each.top) for each in c.logprobs or ()] for c in completions]
    return [[c.token_ids for c in completions], logprobs, llm.embed(prompts)]


def run_in(checkout: Path, cases: list[Any], state_dir: Path) -> list[Any]:
    environment = os.environ | {"PYTHONPATH": str(checkout), "MINIVLLM_STATE_DIR": str(state_dir)}
    command = [sys.executable, __file__, "--child", str(checkout)]
    output = subprocess.check_output(command, input=json.dumps(cases).encode(), env=environment)
    return list(json.loads(output))


def tiny_models(folder: Path) -> list[str]:
    from tests.support import tiny

    plain = [tiny.build(folder / kind, kind) for kind in FAMILIES]
    varied = [tiny.build(folder / f"{kind}-2", kind, **more) for kind, more in VARIANTS.items()]
    return list(map(str, plain + varied))


def compare(other: Path, real_models: list[str], work: Path) -> int:
    cases = [(model, each) for model in tiny_models(work) for each in PRECISIONS + OTHER_SETTINGS]
    cases += [(model, each) for model in real_models for each in PRECISIONS]
    theirs, ours = (
        run_in(checkout, cases, work / f"state-{name}")
        for name, checkout in (("other", other), ("here", HERE))
    )
    different = [case for case, a, b in zip(cases, theirs, ours, strict=True) if a != b]
    for model, settings in different:
        print(f"different: {Path(model).name} {settings}")
    print(f"{len(cases) - len(different)} of {len(cases)} cases are the same to the bit")
    return int(bool(different))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("other", type=Path, help="Another checkout.")
    parser.add_argument("--models", nargs="*", default=[], help="Real models to run too.")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        import minivllm

        assert Path(minivllm.__file__).is_relative_to(options.other), minivllm.__file__
        json.dump([results(*case) for case in json.load(sys.stdin)], sys.stdout)
        return 0
    with tempfile.TemporaryDirectory() as work:
        return compare(options.other.resolve(), options.models, Path(work))


if __name__ == "__main__":
    sys.exit(main())
