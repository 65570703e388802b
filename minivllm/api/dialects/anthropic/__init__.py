"""Anthropic's Messages API."""

from minivllm.api.checks import Json
from minivllm.api.dialects.anthropic import bodies, shapes
from minivllm.api.dialects.anthropic.output import MessageWriter, error_json
from minivllm.api.dialects.base import Endpoint, ModelEndpoint, StreamWriter
from minivllm.api.results import Choice
from minivllm.api.served import Catalog, Served, timestamp
from minivllm.api.tokenizing import tokenize
from minivllm.api.unsupported import ANYWHERE
from minivllm.wire.messages import Tokenize

MODEL_ALIASES = ("claude-*", "opus", "sonnet", "haiku")  # what Claude Code asks for


class CreateMessage(ModelEndpoint):
    summary = "Continue a conversation, in Anthropic's form."
    body: bodies.MessagesBody
    body_type = bodies.MessagesBody
    reply_type = shapes.Message
    event_type = shapes.MessageEvent
    error_type = shapes.MessageError
    unsupported = ANYWHERE | {"mcp_servers": ([],), "container": (), "logprobs": ()}
    model_aliases = MODEL_ALIASES
    error = staticmethod(error_json)

    def reply(self, result: list[Choice]) -> shapes.Message:
        writer = self._writer()
        writer.blocks.extend(result[0].deltas)
        return writer.message()

    def stream(self, accept: str) -> StreamWriter | None:
        return self._writer() if self.body.stream else None

    def _writer(self) -> MessageWriter:
        return MessageWriter(self.request.id, self.model, self.body.thinking.display != "omitted")


class CountTokens(Endpoint):
    summary = "Count a conversation's tokens, in Anthropic's form."
    body: bodies.CountBody
    body_type = bodies.CountBody
    reply_type = shapes.TokenCount
    error_type = shapes.MessageError
    unsupported = CreateMessage.unsupported
    model_aliases = MODEL_ALIASES
    error = staticmethod(error_json)

    def _message(self, request_id: str) -> Tokenize:
        return tokenize(request_id, self.body.chat(), self.body.add_special_tokens)

    def reply(self, result: Json) -> shapes.TokenCount:
        return {"input_tokens": result["count"]}


def model_card(served: Served) -> Json:
    return {
        "type": "model",
        "id": served.name,
        "display_name": served.name,
        "created_at": timestamp(served.since),
        "lifecycle": "active",
        "max_input_tokens": served.loaded and served.loaded.max_model_len,
    }


def list_models(catalog: Catalog) -> Json:
    cards = list(map(model_card, catalog.models))
    ids = [card["id"] for card in cards] or [None]
    return {"data": cards, "has_more": False, "first_id": ids[0], "last_id": ids[-1]}
