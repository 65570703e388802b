"""The bodies of Ollama's requests."""

from typing import Annotated, Any, Literal

import pydantic
from pydantic import BeforeValidator, Field, WrapValidator

from minivllm.api import checks, structured
from minivllm.api.bodies import ConversationBody, GenerationBody, top_count
from minivllm.api.checks import WHOLE, Checked, Json, JsonObject, Text, invalid
from minivllm.api.conversation import MESSAGE_LIST, ChatMessage, ends_with_a_prefill
from minivllm.api.images import MAX_IMAGES, from_base64
from minivllm.api.params import Prompts, TopCount
from minivllm.api.pooling import EmbeddingBody
from minivllm.api.tools import Tool, Tools
from minivllm.api.unsupported import SAMPLERS, refuse_unsupported
from minivllm.wire import messages as m


def _format(given: Any) -> Any:
    if isinstance(given, str) and given not in ("", "json"):
        raise ValueError('must be "json" or a JSON schema')
    return structured.ANY_OBJECT if given == "json" else given or None


def _or_nothing(given: Any, check: pydantic.ValidatorFunctionWrapHandler) -> Any:
    return [] if given in ("", []) else check(given)


def _think(given: Any) -> Any:
    if isinstance(given, bool) or given in ("low", "medium", "high", "max"):
        return given
    raise ValueError("must be true, false, low, medium, high or max")


Think = Annotated[bool | str, BeforeValidator(_think)]
Images = Annotated[
    list[Text], Field(max_length=MAX_IMAGES, fail_fast=True, description="Files, in base64.")
]
Format = Annotated[
    JsonObject | None, BeforeValidator(_format, json_schema_input_type=Literal["", "json"] | Json)
]


class Options(GenerationBody):
    """Any field of a generation may be given here too, and then overrides the body's."""

    n: Literal[1] = 1
    num_predict: Annotated[int, Field(ge=-2, le=checks.INT32_MAX), WHOLE] = 0

    @pydantic.model_validator(mode="before")
    @classmethod
    def _supported(cls, fields: Any) -> Any:
        if isinstance(fields, dict):
            refuse_unsupported(fields, SAMPLERS, "options.")
        return fields

    def overrides(self) -> Json:
        given = {name: getattr(self, name) for name in self.model_fields_set}
        if given.pop("num_predict", 0) > 0:
            given["n_predict"] = self.num_predict
        return given | {"seed": None} if self.seed == -1 else given


class OllamaBody(ConversationBody):
    n: Literal[1] = 1
    options: Options = Options.check({})
    format: Format = None
    think: Think | None = None
    truncate: bool = Field(True, description="Drop the oldest turns until the rest fit.")
    logprobs: bool = False
    top_logprobs: TopCount = 0

    def prompt_for_model(self) -> m.Prompt:
        raise NotImplementedError

    def is_empty(self) -> bool:
        """Return whether the request only asks for the model to be loaded."""
        raise NotImplementedError

    def schemas(self) -> list[m.Schema]:
        # Ollama passes over what it cannot enforce, and its clients cannot ask for anything else.
        own = [structured.json_schema(self.format, False, "format")] if self.format else []
        return own + super().schemas()

    def message(self, request_id: str) -> m.Request:
        top = top_count(self.logprobs, self.top_logprobs)
        merged = self.model_copy(update=self.options.overrides())
        return merged.to_request(request_id, [self.prompt_for_model()], top)

    def _chat(self, turns: list[ChatMessage], tools: list[Tool]) -> m.Chat:
        chat = self.conversation(
            turns,
            tools,
            continued=ends_with_a_prefill(turns),
            effort=self.think if isinstance(self.think, str) else None,
            thinking=None if self.think is None else bool(self.think),
        )
        chat.drop_oldest = self.truncate
        return chat


class OllamaMessage(ChatMessage):
    thinking: Text | None = None
    tool_name: Text | None = None
    images: Images = []

    def turn(self) -> ChatMessage:
        content = [*map(from_base64, self.images), *self.pieces()]
        own = {"reasoning_content": self.thinking, "name": self.tool_name, "content": content}
        return self.model_copy(update={name: value for name, value in own.items() if value})


class OllamaChatBody(OllamaBody):
    messages: Annotated[list[OllamaMessage], MESSAGE_LIST] = []
    tools: Tools = []

    def is_empty(self) -> bool:
        return not self.messages

    def prompt_for_model(self) -> m.Prompt:
        return self._chat([message.turn() for message in self.messages], self.tools)


class OllamaGenerateBody(OllamaBody):
    prompt: Text = ""
    system: Text = ""
    raw: bool = Field(False, description="Use no template.")
    images: Images = []

    def is_empty(self) -> bool:
        return not (self.prompt or self.images)

    def prompt_for_model(self) -> m.Prompt:
        if self.raw and (self.system or self.images):
            param = "system" if self.system else "images"
            raise invalid(param, "a raw prompt has no template to put it in")
        if self.raw:
            return self.prompt
        system = [ChatMessage(role="system", content=self.system)] if self.system else []
        user = ChatMessage.of("user", [*map(from_base64, self.images), self.prompt])
        return self._chat([*system, user], [])


class EmbedBody(EmbeddingBody):
    input: Annotated[Prompts, WrapValidator(_or_nothing)] = []
    encoding_format: Literal["float"] = "float"
    truncate: bool = Field(True, description="Cut an input that is too long.")
    normalize: bool | None = True


class OlderEmbedBody(Checked):
    model: str | None = None
    prompt: Text = ""

    def message(self, request_id: str) -> m.Request:
        return EmbedBody.check({"input": self.prompt}).message(request_id)


class ShowBody(Checked):
    model: str | None = Field(None, validation_alias=pydantic.AliasChoices("model", "name"))
