"""A worker's LoRA adapters. Each has a *slot*, by which a batch's rows name it."""

from collections.abc import Mapping

import torch

from minivllm.errors import RequestError
from minivllm.kernels.ops import MAX_ADAPTERS, LowRank
from minivllm.layers.lora import set_adapter
from minivllm.layers.weights import LinearModules
from minivllm.loader.adapters import read_adapter, refusal
from minivllm.wire import messages as m
from minivllm.worker.loading import LoadedModel


class Adapters:
    """No run may be under way while one is loaded or unloaded."""

    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded = loaded
        self._dtype = torch.float32 if loaded.precision == "fp32" else torch.float16
        self._slots: dict[str, int] = {}  # by digest
        self._adapted: set[LinearModules] = set()  # the layers in which the runner applies LoRA

    def load(self, adapter: m.Adapter) -> None:
        """Raise RequestError if it does not fit the model. A digest is loaded only once."""
        if adapter.digest in self._slots:
            return
        if not self._loaded.linears:
            raise refusal(adapter, "this model has no layers of ours that LoRA can adapt")
        slot = min(set(range(1, MAX_ADAPTERS + 1)) - set(self._slots.values()), default=0)
        if not slot:
            raise refusal(adapter, f"{MAX_ADAPTERS} adapters are loaded, which is the limit")
        try:
            self._place(slot, read_adapter(adapter, self._loaded.linears))
        except (MemoryError, torch.OutOfMemoryError):
            message = f"there is no memory left for the adapter {adapter.name}"
            raise RequestError(message, "out_of_memory", status=503) from None
        self._slots[adapter.digest] = slot

    def unload(self, digest: str) -> None:
        if slot := self._slots.pop(digest, 0):
            self._set(self._adapted, slot, {})

    @property
    def digests(self) -> set[str]:
        return set(self._slots)

    def slot(self, digest: str) -> int:
        """For `Batch.set_adapter`."""
        return self._slots[digest]

    def _place(self, slot: int, updates: Mapping[str, LowRank]) -> None:
        layers = {each for each in self._loaded.linears if dict(each.outputs).keys() & updates}
        try:
            self._set(layers, slot, updates)
            if not layers <= self._adapted:
                self._loaded.rebind()
        except BaseException:
            self._set(layers, slot, {})
            raise
        self._adapted |= layers

    def _set(self, layers: set[LinearModules], slot: int, updates: Mapping[str, LowRank]) -> None:
        for layer in layers:
            set_adapter(self._loaded.ops, layer, slot, updates, self._dtype)
