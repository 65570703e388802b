"""Race a speculating server against a plain one, in turns, and check that their replies are equal.

usage: python -m tools.speculation [--speculation S] [--draft-model M] [--rounds N] [flags for both]
"""

import argparse
import json
import statistics
import sys
import time
from typing import Any

from tools.harness import Served, serve

CODE = '''def total_price(items, tax_rate):
    """Add up the prices of the items, and then the tax."""
    subtotal = 0
    for item in items:
        if item.quantity < 0:
            raise ValueError("a quantity cannot be negative")
        subtotal += item.price * item.quantity
    discount = 0.1 * subtotal if subtotal > 100 else 0
    shipping = 0 if subtotal > 50 else 4.95
    return round((subtotal - discount) * (1 + tax_rate) + shipping, 2)'''
LETTER = (
    "Our libary will be closed from the third of March until the end of April, while the roof is "
    "repared. During that time you can return books to the box outside the town hall, and no fines "
    "will be charged. The reading group will meet in the school on Tuesday evenings, and the story "
    "hour for children moves to the park if the wether is dry. We are sorry for the trouble, and "
    "we look forward to seeing you again in the spring."
)
PROMPTS = {
    "edit": [
        f"Rename subtotal to amount in this code. Reply with the whole function.\n\n{CODE}",
        f"Repeat this text, with its spelling mistakes corrected:\n\n{LETTER}",
    ],
    "prose": [
        "Write a short story about a lighthouse keeper.",
        "Explain why the sky is blue, and why sunsets are red.",
    ],
}
TOKENS = 128


def ask(server: Served, question: str, temperature: float, seed: int) -> tuple[float, list[str]]:
    """The seconds, the prompt's included, and the reply's tokens."""
    # Another beginning in each round, so that the prefix cache has none of the prompt.
    turns = [("system", f"Request {seed}. You are helpful."), ("user", question)]
    body: dict[str, Any] = {"messages": [{"role": r, "content": text} for r, text in turns]}
    body |= {"max_tokens": TOKENS, "stream": True, "temperature": temperature, "seed": seed}
    time.sleep(0.1)  # until the other server is quiet
    began = time.perf_counter()
    with server.open("POST", "/chat", body) as response:
        events = [json.loads(line[6:]) for line in response if line.startswith(b"data: ")]
    return time.perf_counter() - began, [event["token"] for event in events]


def race(plain: Served, fast: Served, kind: str, temperature: float, seeds: range) -> None:
    rounds = []
    for seed in seeds:
        seconds = {plain: 0.0, fast: 0.0}
        tokens = 0
        for number, question in enumerate(PROMPTS[kind]):
            order = (plain, fast) if (seed + number) % 2 else (fast, plain)
            replies = {server: ask(server, question, temperature, seed) for server in order}
            if replies[plain][1] != replies[fast][1]:
                sys.exit(f"the replies differ on {kind} with seed {seed}")
            seconds = {server: seconds[server] + replies[server][0] for server in order}
            tokens += len(replies[plain][1])
        rounds.append(
            (tokens / seconds[plain], tokens / seconds[fast], seconds[plain] / seconds[fast])
        )
    slow, quick, ratio = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{kind:5} at {temperature}: {slow:5.1f} -> {quick:5.1f} tokens/s, {ratio:.2f}x", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speculation", default="auto")
    parser.add_argument("--draft-model")
    parser.add_argument("--rounds", type=int, default=9)
    options, flags = parser.parse_known_args()
    speculation = [f"--speculation={options.speculation}"]
    speculation += [f"--draft-model={options.draft_model}"] if options.draft_model else []
    with serve(*flags, "--speculation=off") as plain, serve(*flags, *speculation) as fast:
        time.sleep(2)  # while they warm their pools
        cases = [(kind, temperature) for temperature in (0.0, 0.7) for kind in PROMPTS]
        for number, case in enumerate(cases):
            race(plain, fast, *case, range(number * options.rounds, (number + 1) * options.rounds))
        print(fast.stats()["speculation"])


if __name__ == "__main__":
    main()
