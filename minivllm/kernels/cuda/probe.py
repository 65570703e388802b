"""The smallest kernel, to learn whether Triton works here before a model is loaded."""

import torch
import triton
import triton.language as tl


@triton.jit
def increment(number: tl.tensor) -> None:
    tl.store(number, tl.load(number) + 1)


def probe(place: torch.device) -> None:
    with torch.cuda.device(place):
        increment[(1,)](torch.zeros(1, device=place))
        torch.cuda.synchronize()
