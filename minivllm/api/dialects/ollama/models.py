"""The served models, as Ollama describes them."""

from typing_extensions import TypedDict

from minivllm.api.checks import Json
from minivllm.api.dialects.base import Endpoint
from minivllm.api.dialects.ollama import bodies, shapes
from minivllm.api.served import DEFAULT_TAG, Catalog, Served, timestamp
from minivllm.errors import RequestError
from minivllm.wire.messages import ModelInfo

# Clients compare this with the release of Ollama that brought a feature, so ours would not do.
API_VERSION = "0.14.0"
NEVER = "2200-01-01T00:00:00Z"  # when a model is unloaded, which is not known ahead


class OllamaModels(TypedDict):
    models: list[Json]


class Show(Endpoint):
    summary = "Describe a model, in Ollama's form."
    body_type = bodies.ShowBody
    reply_type = Json
    error_type = shapes.OllamaError
    error = staticmethod(shapes.error_json)

    def _answer(self, served: Served) -> Json:
        if not served.loaded and served.alias:  # nothing is known of it before its first load
            return {"modified_at": timestamp(served.since), "details": _details(ModelInfo())}
        if not served.loaded:
            raise RequestError("the server is loading", "unavailable", status=503)
        info = served.loaded.info
        return {
            "modified_at": timestamp(served.since),
            "template": info.chat_template,
            "details": _details(info),
            "model_info": {
                "general.architecture": info.architecture,
                "general.basename": served.name,
                f"{info.architecture}.context_length": served.loaded.max_model_len,
                f"{info.architecture}.embedding_length": info.hidden_size,
            },
            "capabilities": info.capabilities,
        }


def list_models(catalog: Catalog) -> OllamaModels:
    return {"models": list(map(_entry, catalog.models))}


def list_running(catalog: Catalog) -> OllamaModels:
    entries = [
        _entry(each) | {"expires_at": NEVER, "context_length": each.loaded.max_model_len}
        for each in catalog.models
        if each.loaded and each.running
    ]
    return {"models": entries}


def version(_: Catalog) -> dict[str, str]:
    return {"version": API_VERSION}


def _entry(served: Served) -> Json:
    info = served.loaded.info if served.loaded else ModelInfo()
    name = served.name if ":" in served.name else served.name + DEFAULT_TAG
    entry = {"name": name, "model": name, "modified_at": timestamp(served.since)}
    facts = {"size": info.size, "digest": info.digest, "details": _details(info)}
    return {**entry, **facts}


def _details(info: ModelInfo) -> Json:
    return {
        "parent_model": "",
        "format": info.format,
        "family": info.architecture,
        "families": [info.architecture],
        "parameter_size": "",
        "quantization_level": info.quantization,
    }
