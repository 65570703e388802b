"""Time 1,000 embeddings: minivllm and llama-server over HTTP, sentence-transformers in process.

    python -m tools.embedding_speed minivllm torch openvino
    python -m tools.embedding_speed minivllm llama-server --gguf FILE [-- LLAMA-SERVER'S FLAGS]

`torch` and `openvino` are sentence-transformers' backends. Each is timed in several ways. The ways
take turns, so that a busy machine slows all alike, and a line gives a way's median.
"""

import argparse
import base64
import contextlib
import itertools
import json
import math
import random
import re
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from minivllm.utils import host
from tools.harness import Served, serve

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SHORTEST, LONGEST = 6, 250  # tokens; the lengths between are spread evenly on a log scale
WARM_UP = 64  # texts

Embed = Callable[[list[str]], NDArray[np.float32]]
Ways = Iterator[tuple[str, Embed]]  # each with a description of its settings


def make_texts(count: int) -> list[str]:
    """Cut passages from Python's language reference. None is too long for any of the three."""
    tokenizer = Tokenizer.from_pretrained(MODEL)
    tokenizer.no_padding()
    words = [word for word in " ".join(topics.values()).split() if any(map(str.isalpha, word))]
    chance, texts, total = random.Random(0), [], 0
    for _ in range(count):
        length = round(math.exp(chance.uniform(math.log(SHORTEST), math.log(LONGEST))))
        start = chance.randrange(len(words) - LONGEST)
        text = " ".join(words[start : start + length])
        tokenizer.enable_truncation(length)
        texts.append(text[: tokenizer.encode(text).offsets[-2][1]])
        total += length
    print(f"{count} texts, {total} tokens", flush=True)
    return texts


def over_http(server: Served, label: str) -> Ways:
    def post(texts: list[str]) -> list[NDArray[np.float32]]:
        body = {"input": texts, "encoding_format": "base64"}
        with server.open("POST", "/v1/embeddings", body) as response:
            data = json.load(response)["data"]
        return [np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in data]

    def embed(texts: list[str], size: int, clients: int) -> NDArray[np.float32]:
        parts = [texts[at : at + size] for at in range(0, len(texts), size)]
        with ThreadPoolExecutor(clients) as threads:
            return np.stack([row for rows in threads.map(post, parts) for row in rows])

    yield f"{label}, one request", lambda texts: embed(texts, len(texts), 1)
    yield f"{label}, 4 clients with 32 texts a request", lambda texts: embed(texts, 32, 4)


def in_process(backend: str = "torch") -> Ways:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(host.usable_cores())
    for dtype, short in (("float32", "f32"), ("bfloat16", "bf16")):
        hint = {"ov_config": {"INFERENCE_PRECISION_HINT": short}}
        options = {"dtype": dtype} if backend == "torch" else hint
        model = SentenceTransformer(MODEL, device="cpu", backend=backend, model_kwargs=options)
        for size in (8, 16, 32, 64):
            yield f"{backend}, {dtype}, batch_size {size}", partial(model.encode, batch_size=size)


@contextlib.contextmanager
def llama_server(program: str, file: str, flags: list[str]) -> Iterator[Served]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [program, "-m", file, "--embeddings", "--host", "127.0.0.1", "--port", str(port)]
    command += ["-t", str(host.usable_cores()), *flags]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, stdout=quiet, stderr=quiet) as process:
        try:
            server = Served(port, process.pid)
            while not _is_healthy(server):
                if process.poll() is not None:
                    raise RuntimeError(f"{command} did not start")
                time.sleep(0.05)
            yield server
        finally:
            process.terminate()


def _is_healthy(server: Served) -> bool:
    with contextlib.suppress(ConnectionError), server.open("GET", "/health") as response:
        return response.status == 200
    return False


def seconds(embed: Embed, texts: list[str]) -> float:
    began = time.perf_counter()
    embed(texts)
    return time.perf_counter() - began


def report(ways: dict[str, Embed], texts: list[str], rounds: int) -> None:
    for embed in ways.values():
        embed(texts[:WARM_UP])
    turns = [{label: seconds(embed, texts) for label, embed in ways.items()} for _ in range(rounds)]
    for label in ways:
        times = [turn[label] for turn in turns]
        each = ", ".join(f"{one:.2f}" for one in times)
        print(f"{len(texts) / statistics.median(times):4.0f} texts/s ({each} s): {label}")


def lowest_cosine(embed: Embed, texts: list[str]) -> float:
    found, expected = embed(texts), next(in_process())[1](texts)
    return float(((found * expected).sum(1) / np.linalg.norm(found, axis=1)).min())


def main() -> None:
    flags = iter(sys.argv[1:])
    ours = list(itertools.takewhile(lambda each: each != "--", flags))
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "what", nargs="+", choices=["minivllm", "torch", "openvino", "llama-server"]
    )
    parser.add_argument("--program", default="llama-server")
    parser.add_argument("--gguf", help="the model as a GGUF file, for llama-server")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--texts", type=int, default=1000)
    parser.add_argument("--only", default="", help="a pattern for the labels of the ways to time")
    parser.add_argument("--cosine", action="store_true", help="compare with float32 afterwards")
    args = parser.parse_args(ours)
    texts = make_texts(args.texts)
    ways: dict[str, Embed] = {}
    with contextlib.ExitStack() as stack:
        for what in args.what:
            if what == "minivllm":
                found = over_http(stack.enter_context(serve(f"--model={MODEL}")), what)
            elif what == "llama-server":
                server = llama_server(args.program, args.gguf, list(flags))
                found = over_http(stack.enter_context(server), what)
            else:
                found = in_process(what)
            ways |= {label: embed for label, embed in found if re.search(args.only, label)}
        report(ways, texts, args.rounds)
        for label, embed in ways.items() if args.cosine else ():
            print(f"lowest cosine with float32 {lowest_cosine(embed, texts[:64]):.6f}: {label}")


if __name__ == "__main__":
    main()
