"""Which way of speculating the settings mean for a model on a backend."""

from minivllm.errors import SettingsError
from minivllm.kernels.interface import Backend
from minivllm.loader.load import is_quantized
from minivllm.settings import EngineSettings
from minivllm.utils.logs import log
from minivllm.wire.messages import Manifest


def choose_speculation(manifest: Manifest, settings: EngineSettings, backend: Backend) -> str:
    """Return the `speculation` in force, which is never "auto"."""
    if settings.speculation == "self" and (cause := _why_no_copy(manifest)):
        raise SettingsError(
            f"speculation = self drafts with a 4-bit copy of the weights, but {manifest.name} "
            f"{cause}; leave speculation at auto"
        )
    if settings.speculation != "auto":
        return settings.speculation
    if not (cause := _why_off(manifest, settings, backend)):
        return "draft" if manifest.draft else "ngram"
    if manifest.draft:
        log.warning("draft_model is used here only with speculation = draft", cause=cause)
    return "off"


def _why_no_copy(manifest: Manifest) -> str | None:
    if "config" in manifest.decoder:
        return "runs on transformers' layers, which cannot have one"
    return "is quantized already" if is_quantized(manifest) else None


def _why_off(manifest: Manifest, settings: EngineSettings, backend: Backend) -> str | None:
    if backend.place.type != "cpu":
        return "speculation has not been measured on a GPU"
    if "config" in manifest.decoder:
        return "on transformers' layers, speculation could change a reply"
    if settings.backend == "reference":
        return "on the reference backend, speculation could change a reply"
    return None
