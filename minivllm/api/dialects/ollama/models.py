"""The served model, as Ollama describes one."""

from typing_extensions import TypedDict

from minivllm.api.checks import Json
from minivllm.api.dialects.base import Endpoint
from minivllm.api.dialects.ollama import bodies, shapes
from minivllm.api.served import DEFAULT_TAG, Served, timestamp
from minivllm.errors import RequestError
from minivllm.wire.messages import ModelInfo

# Clients compare this with the release of Ollama that brought a feature, so ours would not do.
API_VERSION = "0.14.0"
NEVER = "2200-01-01T00:00:00Z"  # when the model is unloaded


class OllamaModels(TypedDict):
    models: list[Json]


class Show(Endpoint):
    summary = "Describe the model, in Ollama's form."
    body_type = bodies.ShowBody
    reply_type = Json
    error_type = shapes.OllamaError
    error = staticmethod(shapes.error_json)

    def _answer(self, served: Served) -> Json:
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


def list_models(served: Served) -> OllamaModels:
    info = served.loaded.info if served.loaded else ModelInfo()
    name = served.name if ":" in served.name else served.name + DEFAULT_TAG
    entry = {"name": name, "model": name, "modified_at": timestamp(served.since)}
    facts = {"size": info.size, "digest": info.digest, "details": _details(info)}
    return {"models": [{**entry, **facts}]}


def list_running(served: Served) -> OllamaModels:
    if not served.loaded:
        return {"models": []}
    running = {"expires_at": NEVER, "context_length": served.loaded.max_model_len}
    return {"models": [entry | running for entry in list_models(served)["models"]]}


def version(_: Served) -> dict[str, str]:
    return {"version": API_VERSION}


def _details(info: ModelInfo) -> Json:
    return {
        "parent_model": "",
        "format": info.format,
        "family": info.architecture,
        "families": [info.architecture],
        "parameter_size": "",
        "quantization_level": info.quantization,
    }
