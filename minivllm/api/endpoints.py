"""The table of endpoints, by path. HTTP, OpenAPI, gRPC and `minivllm batch` all read it."""

import secrets
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from minivllm.api.dialects import anthropic, embeddings, native, ollama, openai, responses, scoring
from minivllm.api.dialects.base import Endpoint, ModelEndpoint
from minivllm.api.dialects.ollama import models
from minivllm.api.served import Catalog


class Listing(NamedTuple):
    """A GET route that describes the server."""

    summary: str
    reply_type: type
    reply: Callable[[Catalog], Mapping[str, Any]]


ENDPOINTS: dict[str, type[Endpoint]] = {
    "/v1/completions": openai.Completions,
    "/v1/chat/completions": openai.ChatCompletions,
    "/generate": native.Generate,
    "/chat": native.Chat,
    "/v1/embeddings": embeddings.Embeddings,
    "/embeddings": embeddings.Embeddings,
    "/v1/rerank": scoring.Rerank,
    "/rerank": scoring.Rerank,
    "/v2/rerank": scoring.Rerank,
    "/classify": scoring.Classify,
    "/tokenize": native.Tokenize,
    "/detokenize": native.Detokenize,
    "/v1/responses": responses.CreateResponse,
    "/v1/messages": anthropic.CreateMessage,
    "/v1/messages/count_tokens": anthropic.CountTokens,
    "/api/chat": ollama.Chat,
    "/api/generate": ollama.Generate,
    "/api/embed": ollama.Embed,
    "/api/embeddings": ollama.OlderEmbed,
    "/api/show": models.Show,
}
MODEL_ENDPOINTS = {path: e for path, e in ENDPOINTS.items() if issubclass(e, ModelEndpoint)}
LISTINGS = {
    "/api/tags": Listing("List the models, for Ollama.", models.OllamaModels, models.list_models),
    "/api/ps": Listing("List those that are loaded.", models.OllamaModels, models.list_running),
    "/api/version": Listing("The version of Ollama's API.", dict[str, str], models.version),
}


def speaks_anthropic(headers: Mapping[str, str]) -> bool:
    return "anthropic-version" in headers


def dialect_of(path: str, headers: Mapping[str, str]) -> type[Endpoint]:
    """Return an endpoint whose errors have the shape that this caller expects, on any path."""
    if path in ENDPOINTS:
        return ENDPOINTS[path]
    if path.startswith("/v1/messages/") or speaks_anthropic(headers):
        return anthropic.CreateMessage
    return ollama.Chat if path.startswith("/api/") else Endpoint


def new_request_id() -> str:
    return f"req-{secrets.token_hex(8)}"
