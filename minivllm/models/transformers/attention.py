"""The attention function that transformers' layers call in place of their own."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad

from minivllm.kernels.cache_spec import AttentionSpec
from minivllm.models.config import Unsupported

NAME = "minivllm"
# Of the arguments that a layer may add. Any other would change the result in a way that we do not.
KNOWN = {"scaling", "sliding_window", "softcap", "is_causal", "dropout", "position_ids"}
KNOWN |= {"use_cache", "output_attentions", "output_hidden_states", "output_router_logits"}
KNOWN |= {"return_dict", "logits_to_keep", "deterministic"}


class Survey:
    """Learns each layer's shape and settings from one pass, whose results mean nothing."""

    def __init__(self, windows: list[int]) -> None:
        self.layers: list[AttentionSpec] = []
        self._windows = windows

    def __call__(self, module: Any, q: Tensor, k: Tensor, v: Tensor, **given: Any) -> Tensor:
        given = {name: value for name, value in given.items() if value is not None}
        if unknown := given.keys() - KNOWN:
            raise Unsupported(f"its attention takes {min(unknown)!r}")
        if not given.get("is_causal", getattr(module, "is_causal", True)):
            raise Unsupported("its attention looks in both directions")
        shape = (q.shape[1], k.shape[1], max(q.shape[3], v.shape[3]))
        if any((spec.heads, spec.kv_heads, spec.head_size) != shape for spec in self.layers):
            raise Unsupported("its layers' heads differ in number or size")
        masked = self._windows[getattr(module, "layer_idx", None) or 0] if self._windows else 0
        window = given.get("sliding_window") or masked
        scale = given.get("scaling", q.shape[3] ** -0.5)
        softcap = given.get("softcap", 0)
        self.layers.append(AttentionSpec(len(self.layers), *shape, scale, window, softcap))
        return q.new_zeros(1, q.shape[2], q.shape[1], v.shape[3])


@dataclass
class PagedAttention:
    """Attention for one pass. The layers call it in the order that the survey saw."""

    layers: Iterator[AttentionSpec]
    attend: Callable[[Tensor, AttentionSpec], Tensor]

    def __call__(self, _: Any, q: Tensor, k: Tensor, v: Tensor, **__: Any) -> Tensor:
        """q, k and v are [1, head, token, size]. Zeros give keys and values one size."""
        size = max(q.shape[3], v.shape[3])
        heads = [pad(part[0].transpose(0, 1), (0, size - part.shape[3])) for part in (q, k, v)]
        mixed = self.attend(torch.cat(heads, dim=1).flatten(1), next(self.layers))
        return mixed.view(1, len(mixed), -1, size)[..., : v.shape[3]].to(v.dtype).contiguous()


class Switch:
    """Chooses one model's attention. Each module holds it, as some pass no arguments on."""

    to: Survey | PagedAttention

    def __init__(self, model: Any) -> None:
        model.set_attn_implementation(NAME)
        for module in model.modules():
            setattr(module, NAME, self)


def _forward(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **given: Any
) -> tuple[Tensor, None]:
    return getattr(module, NAME).to(module, query, key, value, mask=attention_mask, **given), None


transformers.AttentionInterface.register(NAME, _forward)
