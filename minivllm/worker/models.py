"""Load a manifest's weights into our decoder, or into transformers' layers."""

from typing import Protocol

from torch import Tensor

from minivllm.errors import SettingsError
from minivllm.kernels.batch import Batch
from minivllm.kernels.interface import AttentionShape, Backend, KVPool, Runner
from minivllm.kernels.quantized import BITS
from minivllm.loader.checkpoint import Checkpoint
from minivllm.loader.digests import check_unchanged, fingerprint
from minivllm.models.decoder import Decoder
from minivllm.models.spec import TransformersConfig, read_spec
from minivllm.models.weights import Weights
from minivllm.settings import EngineSettings
from minivllm.utils.logs import log
from minivllm.wire.messages import Manifest


class Model(Protocol):
    attention: AttentionShape
    precision: str

    def ropes(self, length: int) -> list[Tensor]: ...

    def bind(self, batch: Batch, pool: KVPool, allowed: Tensor) -> Runner: ...


def load_model(manifest: Manifest, settings: EngineSettings, backend: Backend) -> Model:
    check_unchanged(manifest, settings.state_dir)
    if isinstance(spec := read_spec(manifest.decoder), TransformersConfig):
        return _load_transformers(manifest, spec, settings, backend)
    checkpoint = Checkpoint(manifest.weight_files, spec.architecture, settings.precision)
    key = f"{fingerprint(manifest)} {settings.precision} {spec}"
    weights = backend.load_weights(key, lambda recall: Weights(spec, checkpoint, backend, recall))
    return Decoder(spec, weights, backend)


def _load_transformers(
    manifest: Manifest, spec: TransformersConfig, settings: EngineSettings, backend: Backend
) -> Model:
    from minivllm.models.transformers.decoder import (
        TransformersModel,  # transformers is slow to import
    )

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
    return TransformersModel(spec, manifest.weight_files, settings.precision, backend)
