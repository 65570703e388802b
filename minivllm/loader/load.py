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
from minivllm.layers.weights import LinearModules, Weights, WeightSource
from minivllm.loader.digests import check_unchanged, fingerprint
from minivllm.loader.formats.gguf.checkpoint import Checkpoint
from minivllm.loader.formats.gguf.header import is_gguf
from minivllm.loader.formats.gguf.source import GGUFSource
from minivllm.loader.formats.safetensors import SafetensorsSource
from minivllm.loader.formats.safetensors_files import list_tensors
from minivllm.loader.formats.safetensors_quantized import open_safetensors
from minivllm.models.heads import Heads, load_heads
from minivllm.models.registry import ENCODERS, build_model
from minivllm.settings import EngineSettings
from minivllm.utils.logs import log
from minivllm.wire.messages import Manifest


class Model(NamedTuple):
    precision: str
    cache_specs: Sequence[CacheSpec]
    bind: Callable[[Batch, Sequence[KVPool], Tensor], Runner]  # as `Backend.bind`
    numerics: str = ""  # what the model adds to the backend's
    linears: Sequence[LinearModules] = ()  # those that an adapter may change


def load_model(manifest: Manifest, settings: EngineSettings, backend: Backend) -> Model:
    check_unchanged(manifest, settings.state_dir)
    settings = _with_dtype(manifest, settings)
    if "config" in manifest.decoder:
        return _load_transformers(manifest, settings, backend)
    source = _open(manifest, settings)
    if _is_needlessly_wide(manifest, settings, source):
        settings = settings.model_copy(update={"precision": "fp16"})
        source = _open(manifest, settings)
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
    bind = functools.partial(backend.bind, model.forward)
    return Model(model.precision, specs, bind, model.numerics, weights.linears)


def load_model_heads(manifest: Manifest, settings: EngineSettings) -> Heads:
    """Heads are small, so they are read as they are stored, whatever the `precision`."""
    own = dict(zip(manifest.pooler.files[::-1], manifest.weight_files[::-1], strict=False))
    as_stored = settings.model_copy(update={"precision": "auto", "arithmetic": "auto"})

    @functools.cache
    def source(file: str) -> WeightSource:
        return SafetensorsSource([own[file]], "auto") if file else _open(manifest, as_stored)

    return load_heads(manifest, source)


def is_quantized(manifest: Manifest) -> bool:
    files = manifest.weight_files
    return bool(manifest.quantization or (is_gguf(Path(files[0])) and Checkpoint(files).quantized))


def _with_dtype(manifest: Manifest, settings: EngineSettings) -> EngineSettings:
    if settings.dtype == "auto" or settings.precision != "auto":  # as for a 4-bit draft
        return settings
    if is_quantized(manifest):
        log.info("dtype is not needed: these weights are quantized, and keep their codes")
        return settings
    return settings.model_copy(update={"precision": settings.dtype})


def _open(manifest: Manifest, settings: EngineSettings) -> GGUFSource | SafetensorsSource:
    if is_gguf(Path(manifest.weight_files[0])):
        return GGUFSource(manifest.weight_files, settings.precision, settings.arithmetic)
    source = open_safetensors(manifest, settings)
    if manifest.decoder["tie_word_embeddings"]:
        source.tie_head()
    return source


def _is_needlessly_wide(manifest: Manifest, settings: EngineSettings, source: WeightSource) -> bool:
    """Most encoders are published in fp32. At 16 bits they run twice as fast, and agree with it."""
    if not manifest.pooler.bidirectional or settings.precision != "auto":
        return False
    tokens = ENCODERS[manifest.decoder["architecture"]][0].tokens_module
    return source.precision_of(f"{tokens}.weight") == "fp32"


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
