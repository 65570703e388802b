"""A mixture of experts: a router, and the gated MLPs that it chooses among."""

import functools

from torch import Tensor

from minivllm.errors import ModelError
from minivllm.kernels.ops import ExpertsSpec, Hidden
from minivllm.kernels.weight_file import Fields
from minivllm.layers.weights import Projection, Weights


class MoE:
    def __init__(
        self,
        weights: Weights,
        hidden_size: int,
        inner_size: int,
        spec: ExpertsSpec,
        router: str = "gate",
        bias: bool = False,
        scales: Tensor | None = None,
    ) -> None:
        """`scales` has a factor for each expert's output."""
        if not 0 < spec.top_k <= spec.count:
            raise ModelError(f"a token cannot go to {spec.top_k} of {spec.count} experts")
        source, ops = weights.source, weights.ops

        def pack_router() -> list[Fields]:
            """It stays in floats at any precision, since a small error changes its choice."""
            name = f"{weights.prefix}{router}"
            shift = source.tensor(f"{name}.bias", spec.count) if bias else None
            weight = source.tensor(f"{name}.weight", spec.count, hidden_size)
            return [ops.pack_linear(weight, shift, False)]

        def pack(projection: Projection, outputs: int, inputs: int) -> list[Fields]:
            weight, shift = source.experts(weights.prefix, projection, spec.count, outputs, inputs)
            return [ops.pack_linear(weight, shift, projection == "gate_up", spec.count)]

        up = functools.partial(pack, "gate_up", 2 * inner_size, hidden_size)
        down = functools.partial(pack, "down", hidden_size, inner_size)
        self._router = weights.add_parameter(router, pack_router)
        self._up = weights.add_parameter("experts.gate_up", up)
        self._down = weights.add_parameter("experts.down", down)
        self._scales = None if scales is None else ops.load_vector(scales)
        self._spec = spec
        self._ops = ops

    def __call__(
        self, x: Hidden, residual: Hidden | None = None, route_by: Hidden | None = None
    ) -> Hidden:
        logits = self._ops.linear(x if route_by is None else route_by, self._router.data[0])
        weights = self._up.data[0], self._down.data[0]
        return self._ops.experts(x, logits, weights, self._spec, self._scales, residual)
