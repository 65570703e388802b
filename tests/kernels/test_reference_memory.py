"""Plain torch is the way out on a GPU, so an 8B model's ops must fit in their reserve."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from minivllm.kernels.cache_spec import AttentionSpec
from minivllm.kernels.device_memory import TORCH_OPS_RESERVE
from minivllm.kernels.quantized import Quantized
from minivllm.kernels.reference import formulas
from minivllm.kernels.reference.weights import Linear

ROWS = 512  # the reference backend's step


class PeakMemory(TorchDispatchMode):
    """Counts the bytes of tensors that have only a shape."""

    def __init__(self):
        super().__init__()
        self.held = self.peak = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not operator.is_view:
            self._add(size := result.untyped_storage().nbytes())
            weakref.finalize(result.untyped_storage(), self._add, -size)
        return result

    def _add(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize(("outputs", "rows"), [(128_256, 64), (28_672, ROWS)])
def test_products(outputs, rows, quantized):
    weight = empty(outputs, 4096, dtype=torch.uint8 if quantized else torch.bfloat16)
    if quantized:
        weight = Quantized(4, 4096, torch.bfloat16, weight, empty(outputs, 128), zero=8)
    x = empty(rows, 4096)
    with PeakMemory() as memory:
        Linear(weight, None, rows == ROWS, 1, {}).apply(x, "silu")
    assert 4 * formulas.PIECE <= memory.peak < TORCH_OPS_RESERVE / 2


def test_attention_over_a_long_context():
    q, k = empty(ROWS, 32, 128), empty(32_768, 8, 128)
    lookahead = empty(ROWS, dtype=torch.long)
    with PeakMemory() as memory:
        formulas.attend(q, k, k, lookahead, AttentionSpec(0, 32, 8, 128, 1), None)
    assert 4 * formulas.PIECE <= memory.peak < TORCH_OPS_RESERVE / 2


def test_pieces_give_the_whole(monkeypatch):
    torch.manual_seed(0)
    x, linear = torch.randn(3, 8), Linear(torch.randn(20, 8), torch.randn(20), True, 2, {})
    q, k, spec = torch.randn(5, 4, 6), torch.randn(9, 2, 6), AttentionSpec(0, 4, 2, 6, 1, window=4)

    def compute():
        ahead = torch.tensor([0, 1, 0, 0, 0])
        return linear.apply(x, "silu", 1), formulas.attend(q, k, k, ahead, spec, torch.ones(4))

    whole = compute()
    monkeypatch.setattr(formulas, "PIECE", 72)
    torch.testing.assert_close(compute(), whole)
