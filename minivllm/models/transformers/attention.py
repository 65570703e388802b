"""What transformers' layers call in place of their own attention."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad

from minivllm.kernels.interface import Attention, AttentionShape
from minivllm.models.configs import Unsupported

NAME = "minivllm"
# Of the arguments that a layer may add. Any other would change the result in a way that we do not.
KNOWN = {"scaling", "sliding_window", "softcap", "is_causal", "dropout", "position_ids"}
KNOWN |= {"use_cache", "output_attentions", "output_hidden_states", "output_router_logits"}
KNOWN |= {"return_dict", "logits_to_keep", "deterministic"}


class Survey:
    """Learns each layer's shape and settings from one pass, whose results mean nothing."""

    def __init__(self, windows: list[int]) -> None:
        self.layers: list[Attention] = []
        self._windows, self._shapes = windows, set[tuple[int, int, int]]()

    def __call__(self, module: Any, q: Tensor, k: Tensor, v: Tensor, **given: Any) -> Tensor:
        given = {name: value for name, value in given.items() if value is not None}
        if unknown := given.keys() - KNOWN:
            raise Unsupported(f"its attention takes {min(unknown)!r}")
        if not given.get("is_causal", getattr(module, "is_causal", True)):
            raise Unsupported("its attention looks in both directions")
        self._shapes.add((q.shape[1], k.shape[1], max(q.shape[3], v.shape[3])))
        if len(self._shapes) > 1:
            raise Unsupported("its layers' heads differ in number or size")
        masked = self._windows[getattr(module, "layer_idx", None) or 0] if self._windows else 0
        window = given.get("sliding_window") or masked
        scale = given.get("scaling", q.shape[3] ** -0.5)
        self.layers.append(Attention(len(self.layers), scale, window, given.get("softcap", 0)))
        return q.new_zeros(1, q.shape[2], q.shape[1], v.shape[3])

    def shape(self) -> AttentionShape:
        if not self.layers:
            raise Unsupported("its layers never call transformers' AttentionInterface")
        return AttentionShape(len(self.layers), *min(self._shapes))


class Paged:
    """One pass. The layers call in the order that the survey saw."""

    def __init__(
        self, layers: list[Attention], attend: Callable[[Tensor, Attention], Tensor]
    ) -> None:
        self._layers, self._attend = iter(layers), attend

    def __call__(self, _: Any, q: Tensor, k: Tensor, v: Tensor, **__: Any) -> Tensor:
        """Each is [1, head, token, size]. Zeros give keys and values one size."""
        size = max(q.shape[3], v.shape[3])
        heads = [pad(part[0].transpose(0, 1), (0, size - part.shape[3])) for part in (q, k, v)]
        mixed = self._attend(torch.cat(heads, dim=1).flatten(1), next(self._layers))
        return mixed.view(1, len(mixed), -1, size)[..., : v.shape[3]].to(v.dtype).contiguous()


class Switch:
    """Says what one model's layers call. Some pass no arguments on, so each layer holds this."""

    to: Survey | Paged

    def __init__(self, model: Any) -> None:
        model.set_attn_implementation(NAME)
        for module in model.modules():
            setattr(module, NAME, self)


def _forward(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **given: Any
) -> tuple[Tensor, None]:
    return getattr(module, NAME).to(module, query, key, value, mask=attention_mask, **given), None


transformers.AttentionInterface.register(NAME, _forward)
