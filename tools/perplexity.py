"""Report how much each precision raises a model's perplexity over float32's, through the engine."""

import argparse
import json
import math
import sys
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer

from minivllm import LLM, MinivllmError, SamplingParams
from minivllm.loader.prepare import prepare
from minivllm.settings import EngineSettings, load_settings


def read_text(path: Path | None) -> str:
    """By default the Python language reference, which every Python has."""
    if path is None:
        return "\n".join(topics[name] for name in sorted(topics))
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")


def passages(model: str, text: str, count: int, length: int) -> list[list[int]]:
    """Spread evenly over the text, with no overlap."""
    manifest = prepare(1, model, None, load_settings(EngineSettings, {}).state_dir)
    tokens = Tokenizer.from_file(manifest.tokenizer_file).encode(text).ids
    if len(tokens) < 2:
        sys.exit("the text has fewer than 2 tokens")
    count = max(1, min(count, len(tokens) // length))
    return [tokens[index * len(tokens) // count :][:length] for index in range(count)]


def perplexity(llm: LLM, texts: list[list[int]]) -> float:
    completions = llm.generate(texts, SamplingParams(max_tokens=0, echo=True, logprobs=0))
    values = [each.logprob for completion in completions for each in completion.logprobs[1:]]
    return math.exp(-sum(values) / len(values))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=EngineSettings().model)
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--precisions", nargs="+", default=["auto", "int8", "int4"])
    parser.add_argument("--kv-dtype", default="auto", help="for all but the float32 run")
    parser.add_argument("--passages", type=int, default=32)
    parser.add_argument("--length", type=int, default=512, help="tokens in a passage")
    options = parser.parse_args(arguments)
    if options.length < 2:
        parser.error("--length must be at least 2")
    try:
        texts = passages(options.model, read_text(options.text), options.passages, options.length)
        found = {}
        for precision in ("fp32", *options.precisions):
            settings = {"precision": precision, "prefix_cache_mb": 0, "log_level": "warning"}
            llm = LLM(options.model, kv_dtype=options.kv_dtype if found else "fp32", **settings)
            found[precision] = value = perplexity(llm, texts)
            print(f"{precision:5} {value:9.4f} {value / found['fp32'] - 1:+8.2%}", flush=True)
            del llm
    except (MinivllmError, OSError, UnicodeError) as error:
        sys.exit(f"perplexity: {error}")


if __name__ == "__main__":
    main()
