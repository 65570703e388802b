"""Load a manifest's weights into our decoder, or into transformers' layers."""

from typing import Protocol

import structlog
from torch import Tensor

from minivllm.errors import SettingsError
from minivllm.kernels.batch import Batch
from minivllm.kernels.interface import AttentionShape, Kernels, KVPool, Runner
from minivllm.kernels.quantized import BITS
from minivllm.model.checkpoint import Checkpoint
from minivllm.model.decoder import Decoder
from minivllm.model.digests import check_unchanged, fingerprint
from minivllm.model.spec import BorrowedSpec, read_spec
from minivllm.model.weights import Weights
from minivllm.settings import EngineSettings
from minivllm.wire.parts import Manifest

log = structlog.get_logger()


class Model(Protocol):
    attention: AttentionShape
    precision: str

    def ropes(self, length: int) -> list[Tensor]: ...

    def bind(self, batch: Batch, pool: KVPool, allowed: Tensor) -> Runner: ...


def load_model(manifest: Manifest, settings: EngineSettings, kernels: Kernels) -> Model:
    check_unchanged(manifest, settings.state_dir)
    if isinstance(spec := read_spec(manifest.decoder), BorrowedSpec):
        return _borrow(manifest, spec, settings, kernels)
    checkpoint = Checkpoint(manifest.weight_files, spec.architecture, settings.precision)
    key = f"{fingerprint(manifest)} {settings.precision} {spec}"
    weights = kernels.load_weights(key, lambda recall: Weights(spec, checkpoint, kernels, recall))
    return Decoder(spec, weights, kernels)


def _borrow(
    manifest: Manifest, spec: BorrowedSpec, settings: EngineSettings, kernels: Kernels
) -> Model:
    from minivllm.model.borrowed.decoder import BorrowedDecoder  # transformers is slow to import

    about = f"{manifest.name} ({spec.architecture}) runs on transformers' layers"
    for name, lacking in (
        ("precision", settings.precision in BITS),
        ("arithmetic", settings.arithmetic == "int16"),
        ("deterministic", settings.deterministic),
    ):
        if lacking:
            setting = f"{name} = {str(getattr(settings, name)).lower()}"
            raise SettingsError(f"{about}, as {spec.reason}, and they cannot have {setting}")
    log.warning(f"{about}: it is slower, and a batch can change its replies", cause=spec.reason)
    return BorrowedDecoder(spec, manifest.weight_files, settings.precision, kernels)
