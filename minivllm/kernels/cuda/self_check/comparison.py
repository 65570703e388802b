"""Watch a model's pass, and run each kernel that it launches beside that kernel's fallback.

Activations are first overwritten with noise. A real model's have outliers, beside which an error
would hide, and sharp attention, which would make rounding look like one.
"""

import contextlib
import copy
import functools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from minivllm.kernels.adapter_tiles import cut_by_adapter
from minivllm.kernels.cache_spec import AttentionSpec, EncoderAttentionSpec
from minivllm.kernels.cuda import fallbacks
from minivllm.kernels.cuda.inputs import ADAPTER_TILE, AdaptedRows, CudaBatch, Inputs
from minivllm.kernels.cuda.kernels import KERNELS, Kernels
from minivllm.kernels.cuda.linear import Linear
from minivllm.kernels.cuda.lora import AdapterTable
from minivllm.kernels.cuda.routing import RowGroups
from minivllm.kernels.device_memory import is_out_of_memory
from minivllm.kernels.ops import LowRank
from minivllm.kernels.torch_pool import TorchKVPool

if TYPE_CHECKING:
    from minivllm.kernels.cuda.backend import CudaBackend

WITH_CACHE = ("attention", "causal_conv", "linear_attention")
# Errors are measured against a row's largest value. Rounding explains up to the most of these.
ROUNDINGS, LEAST_TOLERANCE = 4, 1e-3
INT8_TOLERANCE = 0.02  # a key or a value may be rounded the other way
NARROW = 16  # columns; such a row can be near 0 by chance, so its errors are measured against 1


class DeviceLost(Exception):
    """After an illegal access, say, CUDA fails every later call of the process."""


class Comparison:
    def __init__(self, backend: "CudaBackend", pools: Sequence[TorchKVPool]) -> None:
        """The fallbacks keep their keys, values and states in these `pools`."""
        self._backend, self._pools = backend, pools
        self._device = backend.ops.device
        self._noise = torch.Generator(backend.place).manual_seed(0)
        self._width = NARROW  # of the hidden states, once the model has made some
        self.begin_step(has_history=True)

    def begin_step(self, has_history: bool) -> None:
        self._has_history = has_history
        self._seen: set[Hashable] = set()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        backend, before = self._backend, self._backend.ops.kernels
        backend.ops.kernels, backend.checking = Kernels(), True
        for name in KERNELS:
            setattr(backend.ops.kernels, name, functools.partial(self._call, name))
        try:
            yield
        finally:
            backend.ops.kernels, backend.checking = before, False

    @contextlib.contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        """Note an error as the failure of `name`. Running out of memory is no verdict."""
        try:
            yield
            self._device.synchronize()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            lines = str(error).strip().splitlines() or [""]
            self._backend.failed[name] = f"{type(error).__name__}: {lines[0][:300]}"
            try:
                self._device.synchronize()
            except RuntimeError:
                raise DeviceLost from error

    def check_adapters(self) -> None:
        """An adapter may be loaded at any time, so these kernels are checked with made-up ones."""
        place, dtype = self._backend.place, self._backend.ops.dtype
        width = self._width

        def matrix(outputs: int, inputs: int) -> Tensor:
            return self._fill(torch.empty(outputs, inputs, dtype=dtype, device=place), inputs**-0.5)

        def update(rank: int, outputs: int) -> LowRank:
            return LowRank(matrix(rank, width), matrix(outputs, rank))

        outputs = (width, width // 4)
        table = AdapterTable([update(1, size) for size in outputs], place)
        for slot, rank in ((1, 8), (2, 24)):
            table.set(slot, [update(rank, size) for size in outputs], dtype)
        slots = np.arange(3 * ADAPTER_TILE + 5, dtype=np.int32) % 3
        rows, tiles = cut_by_adapter(slots, ADAPTER_TILE)
        parts = ([len(tiles)], tiles.ravel(), rows)
        adapted = AdaptedRows._make(torch.tensor(p, dtype=torch.int32, device=place) for p in parts)
        y, x = matrix(len(slots), sum(outputs)), matrix(len(slots), width)
        self._device.submit(lambda: self._call("add_adapters", y, x, table, adapted)).wait()

    def _call(self, name: str, *arguments: Any) -> Any:
        fallback, failed = getattr(fallbacks, name), self._backend.failed
        if name == "multiply" and self._width == NARROW:
            self._width = arguments[0].shape[1]
        if name in failed:
            return fallback(*self._twin(arguments))
        twin = None
        if self._is_due(name, arguments):
            for each in filter(_is_activation, arguments):
                self._fill(each, _spread(arguments))
            twin = self._twin(arguments)
        with self.blaming(name):
            ours = getattr(Kernels, name)(*arguments)
        if name in failed:
            return fallback(*twin or self._twin(arguments))
        if twin is None:
            return ours
        right = fallback(*twin)
        int8 = any(isinstance(each, AttentionSpec) for each in arguments) and self._has_int8
        if problem := difference(ours, right, self._backend.ops.dtype, int8 * INT8_TOLERANCE):
            failed[name] = f"{problem}, with {len(_values(right))} rows"
            return right
        return ours

    def _is_due(self, name: str, arguments: Sequence[Any]) -> bool:
        """Layers of one shape are compared once in a step, unless each has a cache to keep up."""
        if name in WITH_CACHE:
            return self._has_history
        if name == "route":  # given noise, it leaves no row of the next products unwritten
            return True
        if name == "sample" and not self._has_history:  # its fallback is slow for a full batch
            return False
        signature = (name, *map(_shape, arguments))
        due = signature not in self._seen
        self._seen.add(signature)
        return due

    def _fill(self, tensor: Tensor, spread: float) -> Tensor:
        return tensor.normal_(0, spread, generator=self._noise)

    def _twin(self, arguments: Sequence[Any]) -> list[Any]:
        """Copy all that a kernel may write to. One `memo` keeps views of a tensor together."""
        memo: dict[int, Any] = {}

        def twin(each: Any) -> Any:
            if isinstance(each, CudaBatch):
                return CudaBatch(each.inputs, self._pools)
            if isinstance(each, Inputs):
                return replace(each, sampled=each.sampled.clone(), not_finite=None)
            return copy.deepcopy(each, memo) if _is_activation(each) else each

        return list(map(twin, arguments))

    @property
    def _has_int8(self) -> bool:
        return any(s.dtype == "int8" for pool in self._pools for s in pool.group.attention)


def difference(ours: Any, right: Any, dtype: torch.dtype, least: float = 0) -> str | None:
    """Say how two results differ, if by more than rounding in `dtype` explains."""
    if isinstance(right, tuple):  # from `route`
        pairs = zip(ours, right, strict=True)
        return next(filter(None, (difference(a, b, dtype) for a, b in pairs)), None)
    ours, right = _values(ours), _values(right)
    if not right.is_floating_point():
        return None if torch.equal(ours, right) else "its choices differ from torch's"
    ours, right, known = ours.float(), right.float(), right.isfinite()
    largest = right.where(known, 0).abs().amax(1, keepdim=True)
    largest = largest.clamp(min=1 if right.shape[1] < NARROW else 1e-6)
    error = float(((ours - right).abs() / largest).where(known, 0).nan_to_num(torch.inf).max())
    tolerance = max(ROUNDINGS * torch.finfo(dtype).eps, LEAST_TOLERANCE, least)
    return None if error <= tolerance else f"it is off by {error:.2g} of a row's largest value"


def _values(result: Tensor | RowGroups | tuple[RowGroups, Tensor]) -> Tensor:
    if isinstance(result, tuple):
        return result[1]
    if isinstance(result, Tensor):
        return result
    assert result.counts is not None and result.members is not None
    listed = torch.arange(result.rows, device=result.counts.device) < result.counts[:, None]
    return result.members.where(listed, -1)


def _is_activation(value: object) -> bool:
    """A kernel is given weights only as vectors, or inside other objects."""
    return isinstance(value, Tensor) and value.ndim == 2


def _spread(arguments: Sequence[Any]) -> float:
    """Of the noise: for attention, what gives its scores a spread of about 1."""
    for each in arguments:
        if isinstance(each, AttentionSpec | EncoderAttentionSpec):
            return float((each.scale**2 * each.head_size) ** -0.25)
    return 1


def _shape(value: Any) -> Hashable:
    """All that can choose another compiled kernel."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.data_ptr() % 16
    if isinstance(value, Linear):
        weight = value.weight
        if isinstance(weight, Tensor):
            return weight.shape, value.bias is None
        return (
            len(weight),
            weight.layout,
            *map(_shape, (*weight.planes, weight.order, weight.gains, value.bias)),
        )
    if isinstance(value, RowGroups):
        return value.rows, value.experts, value.top_k
    if isinstance(value, Inputs | CudaBatch | AdapterTable):
        return None
    return tuple(map(_shape, value)) if isinstance(value, tuple) else value
