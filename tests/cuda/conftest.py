import numpy as np
import pytest
import torch


@pytest.fixture(autouse=True)
def poisoned_memory(monkeypatch):
    """Memory that nothing wrote holds NaN, so that a kernel which reads it cannot pass."""

    def poisoning(allocate):
        def poisoned(*args, **options):
            tensor = allocate(*args, **options)
            return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

        return poisoned

    monkeypatch.setattr(torch, "empty", poisoning(torch.empty))
    monkeypatch.setattr(torch.Tensor, "new_empty", poisoning(torch.Tensor.new_empty))
    with np.errstate(all="ignore"):  # the interpreter's padding rows compute with it
        yield
