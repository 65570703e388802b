"""Before a GPU serves a model, compare its kernels and a graph with plain torch, and mend.

What fails gives way to the next safer thing: a graph to direct launches, a kernel to its fallback.
"""

import functools
from typing import TYPE_CHECKING, cast

from minivllm.errors import SettingsError
from minivllm.kernels.cuda import fallbacks
from minivllm.kernels.cuda.kernels import GRAPHS
from minivllm.kernels.cuda.runner import CudaRunner
from minivllm.kernels.cuda.self_check.comparison import Comparison, DeviceLost, difference
from minivllm.kernels.cuda.self_check.steps import Steps
from minivllm.kernels.cuda.self_check.verdicts import Verdicts
from minivllm.kernels.interface import CheckedModel
from minivllm.utils.logs import log

if TYPE_CHECKING:
    from minivllm.kernels.cuda.backend import CudaBackend


def check(backend: "CudaBackend", model: CheckedModel) -> None:
    verdicts = Verdicts.of(backend, model)
    backend.failed |= verdicts.failed
    if not verdicts.complete:
        log.info("checking the GPU's kernels against torch; later starts reuse the result")
        try:
            _check_kernels(backend, model)
            _check_graph(backend, model)
        except DeviceLost:
            verdicts.save(backend.failed, complete=False)
            name, cause = next(reversed(backend.failed.items()))
            raise SettingsError(
                f"the self-check of {name} left the GPU unusable ({cause}). "
                "That is on record: start again to run without it"
            ) from None
        verdicts.save(backend.failed, complete=True)
    _replace_failed(backend)


def _check_kernels(backend: "CudaBackend", model: CheckedModel) -> None:
    steps = Steps(backend, model)
    comparison = Comparison(backend, steps.new_pools())
    with comparison.watching():
        runner = model.bind(steps.batch, steps.new_pools(), model.allowed)
        for has_history in steps.for_kernels():
            comparison.begin_step(has_history)
            runner.start().wait()
        comparison.check_adapters()


def _check_graph(backend: "CudaBackend", model: CheckedModel) -> None:
    """Replay some steps, then launch the same padded steps directly."""
    if not (backend.uses_graphs and model.groups):
        return
    steps = Steps(backend, model, small=True)
    with Comparison(backend, []).blaming(GRAPHS):
        runner = model.bind(steps.batch, steps.new_pools(), model.allowed)
        run = functools.partial(steps.logits_for_graphs, runner)
        replayed = run()
        cast(CudaRunner, runner).replays = False
        if problem := difference(replayed, run(), backend.ops.dtype):
            backend.failed[GRAPHS] = problem


def _replace_failed(backend: "CudaBackend") -> None:
    for name, cause in backend.failed.items():
        if name == GRAPHS:
            log.warning("CUDA graphs failed the self-check, so none is used", cause=cause)
            continue
        if backend.ops.deterministic:
            raise SettingsError(
                f"the kernel {name} failed the self-check ({cause}), and torch's operation "
                "in its place is not batch-invariant; unset deterministic to run with that"
            )
        setattr(backend.ops.kernels, name, getattr(fallbacks, name))
        what = "a kernel failed the self-check, so torch does its work, slowly and with no graphs"
        log.warning(what, kernel=name, cause=cause)
