from dataclasses import replace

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


@pytest.fixture(autouse=True, scope="module")
def no_self_check(state_dir):
    """It would put torch in the place of a wrong kernel, and so hide that from these tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINIVLLM_SELF_CHECK", "false")
        yield


@pytest.fixture(autouse=True)
def quicker_interpreter(monkeypatch):
    """Leave out two fifths of the interpreter's time, in which it does nothing to the results."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    patch, launch, patched = interpreter._patch_builtin, interpreter.GridExecutor.__call__, set()

    def patch_once(module, *more):  # it would scan them again for each call inside a kernel
        if module not in patched:
            patched.add(module)
            patch(module, *more)

    def launch_afresh(*args, **options):
        patched.clear()
        return launch(*args, **options)

    monkeypatch.setattr(interpreter, "_patch_builtin", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
    # Outside its debug mode it computes these checks, and then drops them.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
