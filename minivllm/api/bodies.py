"""The bodies of requests, each with the message that it becomes."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator

from minivllm.api import checks
from minivllm.api.checks import WHOLE, Checked, JsonObject, Text, invalid
from minivllm.api.conversation import Messages, ToolChoice, Tools, make_chat
from minivllm.api.params import Count, Prompts, SamplingFields, Stops, TopCount
from minivllm.errors import RequestError
from minivllm.settings.table import ANY_CASE
from minivllm.wire import messages as m


def _priority_name(given: Any) -> Any:
    """Name a priority. vLLM's clients send a number, where less is more urgent."""
    if type(given) is int:
        return "high" if given < 0 else "low" if given else "normal"
    return given.lower() if isinstance(given, str) else given


_Level = Literal["high", "normal", "low"]
Priority = Annotated[_Level, BeforeValidator(_priority_name, json_schema_input_type=_Level | int)]
PRIORITIES = {"high": m.HIGH, "normal": m.NORMAL, "low": m.LOW}


class StreamOptions(Checked):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(SamplingFields):
    model: str | None = None
    max_completion_tokens: Count | None = Field(None, description="Overrides `max_tokens`.")
    stop_sequences: Stops | None = Field(None, description="Another name for `stop`.")
    priority: Priority = "normal"
    stream: bool | None = None
    stream_options: StreamOptions = StreamOptions()

    def _with_own_fields(self, request: m.Request) -> m.Request:
        request.priority = PRIORITIES[self.priority]
        if self.stop_sequences is not None:
            if self.stop is not None:
                raise RequestError("give stop or stop_sequences, not both", "invalid_value", "stop")
            request.stop = self.stop_sequences
        if self.max_completion_tokens is not None:
            request.max_tokens = self.max_completion_tokens
        return request


def _count(logprobs: Any) -> Any:
    """Take true or false for a count of logprobs: clients that share code with chat send them."""
    return None if logprobs is False else 0 if logprobs is True else logprobs


class CompletionBody(GenerationBody):
    prompt: Prompts
    echo: bool = False
    logprobs: Annotated[TopCount | None, BeforeValidator(_count)] = None
    top_logprobs: TopCount = 0

    def message(self, request_id: str) -> m.Request:
        top = _top(self.logprobs is not None, max(self.logprobs or 0, self.top_logprobs))
        return self._with_own_fields(self.to_request(request_id, [*self.prompt], top, self.echo))


class ChatBody(GenerationBody):
    messages: Messages
    tools: Tools = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: TopCount = 0
    truncation: Annotated[Literal["auto", "disabled"], ANY_CASE] = Field(
        "disabled", description="`auto` drops the oldest turns until the rest fit."
    )
    add_generation_prompt: bool = True
    chat_template_kwargs: JsonObject = {}
    reasoning_effort: Literal["none", False] | None = None

    def chat(self) -> m.Chat:
        variables = {"add_generation_prompt": self.add_generation_prompt}
        if self.reasoning_effort:
            variables["enable_thinking"] = False
        variables |= self.chat_template_kwargs
        chat = make_chat(self.messages, self.tools, variables, self.tool_choice)
        chat.parallel_calls = self.parallel_tool_calls
        chat.drop_oldest = self.truncation == "auto"
        return chat

    def message(self, request_id: str) -> m.Request:
        top = _top(self.logprobs, self.top_logprobs)
        return self._with_own_fields(self.to_request(request_id, [self.chat()], top))


def _top(logprobs: bool, count: int) -> int | None:
    if count and not logprobs:
        raise invalid("top_logprobs", "it needs logprobs to be true")
    return count if logprobs else None


class EmbeddingBody(Checked):
    model: str | None = None
    input: Prompts
    encoding_format: Annotated[Literal["float", "base64"], ANY_CASE] = "float"
    dimensions: Annotated[int, Field(ge=1, le=checks.INT32_MAX), WHOLE] | None = None
    priority: Priority = "normal"

    def message(self, request_id: str) -> m.Request:
        sampling = m.SamplingOptions(seed=0, repetition_penalty=1)
        request = m.Request(request_id, [*self.input], sampling, max_tokens=0)
        request.pooling = m.PoolingOptions(self.dimensions)
        request.priority = PRIORITIES[self.priority]
        return request


class TokenizeBody(Checked):
    """Give `prompt` or `messages`."""

    model: str | None = None
    prompt: Text | None = None
    messages: Messages | None = None
    tools: Tools = []
    add_generation_prompt: bool = True
    chat_template_kwargs: JsonObject = {}
    add_special_tokens: bool | None = Field(None, description="Unset: as when generating.")
    return_token_strs: bool = False

    def message(self, request_id: str) -> m.Tokenize:
        if (self.prompt is None) == (self.messages is None):
            raise invalid("prompt", "give either it or messages")
        prompt: str | m.Chat = self.prompt or ""
        if self.messages:
            variables = {"add_generation_prompt": self.add_generation_prompt}
            prompt = make_chat(self.messages, self.tools, variables | self.chat_template_kwargs)
        if len(prompt.turns if isinstance(prompt, m.Chat) else prompt) > checks.MAX_TOKENIZE:
            name = "messages" if self.messages else "prompt"
            raise invalid(name, f"must have at most {checks.MAX_TOKENIZE} characters")
        return m.Tokenize(request_id, prompt, self.add_special_tokens, self.return_token_strs)


class DetokenizeBody(Checked):
    model: str | None = None
    tokens: Annotated[list[int], PlainValidator(checks.token_ids, json_schema_input_type=list[int])]

    def message(self, request_id: str) -> m.Detokenize:
        if len(self.tokens) > checks.MAX_TOKENIZE:
            raise invalid("tokens", f"must have at most {checks.MAX_TOKENIZE} ids")
        return m.Detokenize(request_id, self.tokens)
