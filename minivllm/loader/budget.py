"""Refuse a model whose weights cannot fit in memory, and say what would."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from minivllm.errors import ModelError
from minivllm.loader.sizes import Footprint
from minivllm.settings import EngineSettings
from minivllm.utils import host
from minivllm.utils.terminal import size_text

COMFORTABLE = 0.85  # of the memory; advice leaves the rest to the KV pool and the processes
Q4_K_M_BYTES = 4.9 / 8  # for each weight, in a typical file
OtherFiles = Callable[[int], Iterator[tuple[str, Footprint]]]  # as `other_gguf_files`


class Option(NamedTuple):
    change: str
    size: int


@dataclass(frozen=True)
class Budget:
    """`memory` is all that there is, since what other programs hold now may be free later."""

    memory: int
    settings: EngineSettings
    on_gpu: bool = False

    def check(
        self, name: str, models: Sequence[Footprint], other_files: OtherFiles | None = None
    ) -> None:
        """`models` has the model, and then its draft model if it has one."""
        if (size := self._size(models)) <= self.memory:
            return
        extra = self._extra(models)
        place = "the GPU" if self.on_gpu else "this machine"
        width = "precision" if self.settings.dtype == "auto" else "dtype"
        raise ModelError(
            f"{name} is too large: its weights{f' with {extra}' if extra else ''} take about "
            f"{size_text(size)} at {width} = {getattr(self.settings, width)}, and {place} has "
            f"{size_text(self.memory)} of memory. {self._advice(models, other_files)}"
        )

    def _size(self, models: Sequence[Footprint]) -> int:
        copy = models[0].size("int4") if self.settings.speculation == "self" else 0
        return copy + sum(model.size(self._precision(model), self.on_gpu) for model in models)

    def _precision(self, model: Footprint) -> str:
        precision = model.precision_with(self.settings.precision, self.settings.dtype)
        narrowed = self.settings.arithmetic == "int16" and precision in ("auto", "fp32")
        return "fp16" if narrowed else precision

    def _extra(self, models: Sequence[Footprint]) -> str:
        if self.settings.speculation == "self":
            return "speculation = self"
        return "draft_model" if models[1:] else ""

    def _advice(self, models: Sequence[Footprint], other_files: OtherFiles | None) -> str:
        best = self._choose(self._precisions(models)) or self._choose(self._alone(models))
        if not best and other_files:
            best = self._choose(self._files(models, other_files))
        if best:
            return f"It would fit with {best.change}, at about {size_text(best.size)}"
        narrowest = int(Q4_K_M_BYTES * sum(matrix.weights for matrix in models[0].matrices))
        if models[0].exact and models[0].native and narrowest <= self.memory:
            return f"No precision would fit, but a Q4_K_M file of it would: {size_text(narrowest)}"
        return (
            f"No precision{' or GGUF file' if other_files else ''} would fit; use a smaller model"
        )

    def _choose(self, options: Iterator[Option]) -> Option | None:
        """Options come widest first. Take the first with room to spare, or else the last."""
        tight = None
        for option in options:
            if option.size <= COMFORTABLE * self.memory:
                return option
            if option.size <= self.memory:
                tight = option
        return tight

    def _precisions(self, models: Sequence[Footprint]) -> Iterator[Option]:
        allowed = set.intersection(*(model.precisions for model in models))
        if self.settings.speculation == "self":
            allowed.discard("int4")
        change = "" if self.settings.dtype == "auto" else " and dtype = auto"
        for precision in ("auto", "bf16", "int8", "int4"):
            if precision in allowed and (precision == "auto" or _countable(models)):
                changed = self._with(precision=precision, dtype="auto", arithmetic="auto")
                yield Option(f"precision = {precision}{change}", changed._size(models))

    def _alone(self, models: Sequence[Footprint]) -> Iterator[Option]:
        if extra := self._extra(models):
            for change, size in self._with(speculation="auto")._precisions(models[:1]):
                yield Option(f"{change} and without {extra}", size)

    def _files(self, models: Sequence[Footprint], other_files: OtherFiles) -> Iterator[Option]:
        change = "" if self.settings.precision == "auto" else " and precision = auto"
        for name, model in other_files(self.memory):
            size = self._with(precision="auto", arithmetic="auto")._size([model, *models[1:]])
            yield Option(f"model = {name}{change}", size)

    def _with(self, **changes: str) -> "Budget":
        return replace(self, settings=self.settings.model_copy(update=changes))


def local_budget(settings: EngineSettings) -> Budget | None:
    """Return the budget of a worker on this machine, or None if its GPU's memory is not known."""
    if settings.device == "cpu" or (settings.device == "auto" and not host.has_gpu()):
        return Budget(host.total_memory(), settings)
    memory = host.gpu_memory()
    return Budget(memory, settings, on_gpu=True) if memory else None


def _countable(models: Sequence[Footprint]) -> bool:
    """Of a file that is known only by its length, the weights may be more than was counted."""
    return all(model.exact or not model.quantized for model in models)
