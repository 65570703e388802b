"""Load a manifest's model onto a backend: on our own layers, or on those of transformers."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from minivllm.errors import SettingsError
from minivllm.kernels.batch import Batch
from minivllm.kernels.cache_spec import CacheSpec
from minivllm.kernels.interface import Backend, KVPool, Runner
from minivllm.kernels.rounding import BITS
from minivllm.kernels.weight_file import open_weights
from minivllm.layers.weights import Weights
from minivllm.loader.digests import check_unchanged, fingerprint
from minivllm.loader.formats.gguf.header import is_gguf
from minivllm.loader.formats.gguf.source import GGUFSource
from minivllm.loader.formats.safetensors import SafetensorsSource
from minivllm.loader.formats.safetensors_files import list_tensors
from minivllm.loader.formats.safetensors_quantized import open_safetensors
from minivllm.models.registry import build_model
from minivllm.settings import EngineSettings
from minivllm.utils.logs import log
from minivllm.wire.messages import Manifest


class Model(NamedTuple):
    precision: str
    cache_specs: Sequence[CacheSpec]
    bind: Callable[[Batch, Sequence[KVPool], Tensor], Runner]  # as `Backend.bind`
    numerics: str = ""  # what the model adds to the backend's


def load_model(manifest: Manifest, settings: EngineSettings, backend: Backend) -> Model:
    check_unchanged(manifest, settings.state_dir)
    if "config" in manifest.decoder:
        return _load_transformers(manifest, settings, backend)
    source: GGUFSource | SafetensorsSource
    if is_gguf(Path(manifest.weight_files[0])):
        source = GGUFSource(manifest.weight_files, settings.precision, settings.arithmetic)
    else:
        source = open_safetensors(manifest, settings)
        if manifest.decoder["tie_word_embeddings"]:
            source.tie_head()
    weights = Weights(source, backend.ops, {})
    model = build_model(
        manifest.decoder, weights, settings.max_model_len or manifest.context_length
    )
    file = None
    if packing := backend.packing(source.quantized):
        key = f"{fingerprint(manifest)} {settings.precision} {manifest.decoder} {packing}"
        packers = {name: parameter.pack for name, parameter in weights.parameters.items()}
        file = open_weights(settings.state_dir, key, packers)
    for name, parameter in weights.parameters.items():
        parts = file[name] if file else parameter.pack()
        parameter.data = list(map(backend.ops.load_linear, parts))
    specs = [spec for layer in model.layers for spec in layer.mixer.specs]
    return Model(
        model.precision, specs, functools.partial(backend.bind, model.forward), model.numerics
    )


def _load_transformers(manifest: Manifest, settings: EngineSettings, backend: Backend) -> Model:
    from minivllm.models.transformers.config import TransformersConfig  # slow to import
    from minivllm.models.transformers.model import TransformersModel

    config = TransformersConfig(**manifest.decoder)
    about = f"{manifest.name} ({config.architecture}) runs on transformers' layers"
    for name, lacking in (
        ("precision", settings.precision in BITS),
        ("arithmetic", settings.arithmetic == "int16"),
        ("deterministic", settings.deterministic),
    ):
        if lacking:
            setting = f"{name} = {str(getattr(settings, name)).lower()}"
            raise SettingsError(f"{about}, as {config.reason}, and they cannot have {setting}")
    log.warning(f"{about}: it is slower, and a batch can change its replies", cause=config.reason)
    files = {each.name: each.file for each in list_tensors(manifest.weight_files)}
    model = TransformersModel(config, files, settings.precision, backend)
    bind = functools.partial(backend.bind_torch, model.layers)
    return Model(model.precision, model.layers.attention, bind)
