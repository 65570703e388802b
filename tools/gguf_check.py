"""Compare our reading of GGUF files with llama.cpp's, and with transformers' in float32.

A model needs --llama-server, and transformers needs the accelerate package to read it. A file
with a .inp and a .out beside it is one of llama.cpp's test vocabularies, in its models/ folder.
"""

import argparse
import contextlib
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import httpx2
import torch
import transformers

from minivllm import LLM, MinivllmError, SamplingParams
from minivllm.loader.formats.gguf.checkpoint import Checkpoint
from minivllm.loader.formats.gguf.vocabulary import Vocabulary
from tools.perplexity import passages, read_text

QUESTIONS = [
    "What is the capital of France, and what is it known for?",
    "Write a Python function that reverses a string.",
    "Why is the sky blue?",
    "Traduis en français : « I'll have 12345 apples 🍎 ».",
]
REPLY_TOKENS = 32
PASSAGES, PASSAGE_TOKENS = 4, 128
SEPARATOR = "\n__ggml_vocab_test__\n"

Post = Callable[..., Any]


def check_vocabulary(path: Path) -> str:
    tokenizer = Vocabulary(Checkpoint([path], vocabulary=True)).tokenizer()
    texts = Path(f"{path}.inp").read_bytes().decode().split(SEPARATOR)[:-1]
    lines = Path(f"{path}.out").read_text().splitlines()
    same = sum(
        tokenizer.encode(text, add_special_tokens=False).ids == list(map(int, line.split()))
        for text, line in zip(texts, lines, strict=True)
    )
    return f"{same} of {len(texts)} texts have llama.cpp's ids"


@contextlib.contextmanager
def llama_server(program: Path, model: Path) -> Iterator[Post]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [program, "-m", model, "--host", "127.0.0.1", "--port", str(port), "-c", "512"]
    http = httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(httpx2.TransportError):
                    if http.get("/health").is_success:
                        break
                time.sleep(0.2)
            yield lambda path, **body: http.post(path, json=body).raise_for_status().json()
        finally:
            process.terminate()


def llama_cpp_reply(post: Post, question: str) -> tuple[list[int], list[int]]:
    """Return the ids of the prompt, and of the greedy reply."""
    text = post("/apply-template", messages=[{"role": "user", "content": question}])["prompt"]
    prompt = post("/tokenize", content=text, add_special=True)["tokens"]
    options = {"n_predict": REPLY_TOKENS, "temperature": 0, "return_tokens": True}
    return prompt, post("/completion", prompt=prompt, cache_prompt=False, **options)["tokens"]


def check_model(path: Path, program: Path) -> str:
    text = read_text(None)
    with llama_server(program, path) as post:
        their_ids = post("/tokenize", content=text, add_special=True)["tokens"]
        replies = [llama_cpp_reply(post, question) for question in QUESTIONS]
    [our_ids] = passages(str(path), text, 1, 10 * len(text))
    llm = LLM(path, max_model_len=512, log_level="warning")
    scoring = SamplingParams(max_tokens=0, echo=True, logprobs=1)
    prompts_same = sum(
        [each.token_id for each in llm.chat([{"role": "user", "content": q}], scoring)[0].logprobs]
        == prompt
        for q, (prompt, _) in zip(QUESTIONS, replies, strict=True)
    )
    picks = [
        next(iter(each.top)) == each.token_id
        for prompt, reply in replies
        for each in llm.generate([prompt + reply], scoring)[0].logprobs[len(prompt) :]
    ]
    texts = passages(str(path), text, PASSAGES, PASSAGE_TOKENS)
    ours = [each.logprob for scored in llm.generate(texts, scoring) for each in scored.logprobs[1:]]
    errors = [abs(a - b) for a, b in zip(ours, float32_logprobs(path, texts), strict=True)]
    return (
        f"{len(their_ids):,} token ids {'equal' if our_ids == their_ids else 'DIFFER from'} "
        f"llama.cpp's, as do {prompts_same} of {len(QUESTIONS)} chat prompts; "
        f"{sum(picks)} of its {len(picks)} greedy tokens are ours too; "
        f"logprobs are {statistics.mean(errors):.4f} from float32 on average"
    )


@torch.no_grad()
def float32_logprobs(path: Path, texts: list[list[int]]) -> list[float]:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        path.parent, gguf_file=path.name, dtype=torch.float32
    )
    tokens = torch.tensor(texts)
    logprobs = model(tokens).logits[:, :-1].log_softmax(-1)
    return logprobs.gather(2, tokens[:, 1:, None]).flatten().tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--llama-server", type=Path, default="llama-server")
    options = parser.parse_args()
    for path in options.files:
        try:
            if Path(f"{path}.inp").exists():
                result = check_vocabulary(path)
            else:
                result = check_model(path, options.llama_server)
        except MinivllmError as error:
            result = f"refused: {error}"
        except (OSError, ImportError, httpx2.HTTPError) as error:
            sys.exit(f"gguf_check: {error}")
        print(f"{path.name}: {result}", flush=True)


if __name__ == "__main__":
    main()
