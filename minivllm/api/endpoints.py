"""The table of endpoints, by path. HTTP, OpenAPI, gRPC and `minivllm batch` all read it."""

import secrets

from minivllm.api.dialects import native, openai
from minivllm.api.dialects.base import Endpoint, ModelEndpoint

ENDPOINTS: dict[str, type[Endpoint]] = {
    "/v1/completions": openai.Completions,
    "/v1/chat/completions": openai.ChatCompletions,
    "/generate": native.Generate,
    "/chat": native.Chat,
    "/v1/embeddings": openai.Embeddings,
    "/embeddings": openai.Embeddings,
    "/tokenize": native.Tokenize,
    "/detokenize": native.Detokenize,
}
MODEL_ENDPOINTS = {path: e for path, e in ENDPOINTS.items() if issubclass(e, ModelEndpoint)}


def new_request_id() -> str:
    return f"req-{secrets.token_hex(8)}"
