"""Compare a model's replies about a picture with transformers', and time its vision tower.

python -m tools.image_check [MODEL] [--precision fp32] [--time | --beside]
"""

import argparse
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import transformers
from PIL import Image, ImageDraw, ImageFont

from minivllm import LLM
from tests.support.engine import greedy
from tests.support.server import Server
from tests.support.vision import messages, oracle_inputs, oracle_logprobs, part, picture

QUESTION = "What does the text say, and what shapes are there?"


def drawing() -> Image.Image:
    image = Image.new("RGB", (800, 600), "white")
    pen = ImageDraw.Draw(image)
    pen.ellipse((80, 250, 330, 500), "red")
    pen.rectangle((470, 270, 700, 500), "blue")
    pen.text((130, 70), "OPEN AT NINE", "black", ImageFont.load_default(80))
    return image


def compare(llm: LLM, model: str) -> None:
    processor = transformers.AutoProcessor.from_pretrained(model, backend="pil")
    oracle = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    image = drawing()
    [reply] = llm.chat(messages([image, QUESTION]), greedy(32, logprobs=5))
    inputs = oracle_inputs(processor, [[image, QUESTION]])
    expected = oracle_logprobs(oracle, inputs, reply.token_ids)
    rows = list(zip(reply.logprobs or [], expected, strict=True))
    errors = [abs(value - row[token]) for ours, row in rows for token, value in ours.top.items()]
    same = sum(ours.token_id == row.argmax() for ours, row in rows)
    print(repr(reply.text))
    print(f"prompt tokens: {reply.prompt_tokens}, and transformers' {inputs['input_ids'].numel()}")
    print(f"greedy tokens that are transformers' too: {same} of {len(rows)}")
    print(f"top 5 logprobs: off by {max(errors):.5f} at most, {sum(errors) / len(errors):.5f} mean")


def time_first_tokens(llm: LLM) -> None:
    llm.chat(messages([part(picture(800, 600), detail="low")]), greedy(1))  # loads the tower
    image = drawing()
    for name, turn in {
        "a new image": [image, QUESTION],
        "that image after other text": ["Look.", image, QUESTION],
        "that image with another question": [image, "What is red?"],
        "a new image in low detail": [part(picture(800, 600, seed=1), detail="low"), QUESTION],
    }.items():
        chat = messages(turn)
        began = time.perf_counter()
        [reply] = llm.chat(chat, greedy(1))
        print(f"{name}: {time.perf_counter() - began:.2f} s, {reply.prompt_tokens} tokens")


def stream_beside(model: str, precision: str) -> None:
    """Time a text stream through a server: alone, and while an image is its first."""
    flags = [f"--model={model}", f"--precision={precision}", "--speculation=off"]
    body = {"messages": messages([drawing(), QUESTION]), "max_tokens": 1}
    with Server(*flags) as server, ThreadPoolExecutor(1) as thread:
        server.wait_until_ready()
        for name, work in (("alone", (time.sleep, 3)), ("beside", (server.call, "/chat", body))):
            times: list[float] = []
            for _ in server.stream("Once", max_tokens=8000, ignore_eos=True, seed=1):
                if not times:
                    job = thread.submit(*work)
                times.append(time.perf_counter())
                if job.done():
                    break
            longest = max(later - earlier for earlier, later in itertools.pairwise(times))
            took = times[-1] - times[0]
            print(f"{name}: {took:.1f} s, {len(times) / took:.0f} tokens/s, gap {longest:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--time", action="store_true", help="time first tokens, and compare none")
    parser.add_argument("--beside", action="store_true", help="time a stream beside an image")
    options = parser.parse_args()
    if options.beside:
        stream_beside(options.model, options.precision)
        return
    llm = LLM(options.model, precision=options.precision)
    if options.time:
        time_first_tokens(llm)
    else:
        compare(llm, options.model)


if __name__ == "__main__":
    main()
