"""The bodies of requests, each with the message that it becomes."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator

from minivllm.api import checks, structured
from minivllm.api.checks import WHOLE, Checked, Json, JsonObject, Text, invalid
from minivllm.api.conversation import ChatMessage, Messages, make_chat
from minivllm.api.params import Count, Penalty, Prompts, Salt, SamplingFields, Stops, TopCount
from minivllm.api.tools import Tool, ToolChoice, Tools
from minivllm.errors import RequestError
from minivllm.settings.values import ANY_CASE
from minivllm.wire import messages as m
from minivllm.wire.messages.pooling import Task


def _priority_name(given: Any) -> Any:
    """Name a priority. vLLM's clients send a number, where less is more urgent."""
    if type(given) is int:
        return "high" if given < 0 else "low" if given else "normal"
    return given.lower() if isinstance(given, str) else given


_Level = Literal["high", "normal", "low"]
Priority = Annotated[_Level, BeforeValidator(_priority_name, json_schema_input_type=_Level | int)]
PRIORITIES = {"high": m.HIGH, "normal": m.NORMAL, "low": m.LOW}
Effort = Annotated[str, Field(pattern=r"^\w{1,32}$"), ANY_CASE]
OptionalEffort = Annotated[Effort | None, BeforeValidator(lambda given: given or None)]
Truncation = Annotated[Literal["auto", "disabled"], ANY_CASE]
Length = Annotated[int, Field(ge=1, le=checks.INT32_MAX), WHOLE]
Documents = Annotated[list[JsonObject], Field(max_length=checks.MAX_PARTS, fail_fast=True)]


class StreamOptions(Checked):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(SamplingFields):
    """The fields of every generation over HTTP, under the names that other servers use too."""

    model: str | None = None
    max_completion_tokens: Count | None = Field(None, description="Overrides `max_tokens`.")
    stop_sequences: Stops | None = Field(None, description="Another name for `stop`.")
    priority: Priority = "normal"
    stream: bool | None = None
    stream_options: StreamOptions = StreamOptions()
    n_predict: Annotated[int, Field(ge=-2, le=checks.INT32_MAX), WHOLE] | None = Field(
        None, description="As `max_tokens`, but lowered to fit. Below 0: all that fit."
    )
    repeat_penalty: Penalty | None = Field(None, description="Overrides `repetition_penalty`.")
    json_schema: structured.SchemaOrText | None = None
    grammar: structured.Source = Field("", description="Lark or GBNF.")
    guided_json: structured.SchemaOrText | None = None
    guided_regex: structured.Source | None = None
    guided_choice: structured.Choices | None = None
    guided_grammar: structured.Source | None = None

    def schemas(self) -> list[m.Schema]:
        guided = (self.guided_json, self.guided_regex, self.guided_choice, self.guided_grammar)
        found = super().schemas() + structured.constraints("guided_", *guided)
        if self.json_schema is not None:  # llama-server passes over what it cannot enforce
            found.append(structured.json_schema(self.json_schema, False, "json_schema"))
        return found + structured.constraints("", None, None, None, self.grammar or None)

    def to_request(
        self, request_id: str, prompts: list[m.Prompt], logprobs: int | None, echo: bool = False
    ) -> m.Request:
        request = super().to_request(request_id, prompts, logprobs, echo)
        request.priority = PRIORITIES[self.priority]
        if self.repeat_penalty is not None:
            request.sampling.repetition_penalty = self.repeat_penalty
        if self.n_predict == 0:
            request.max_tokens = self.max_tokens or 0
        elif self.n_predict:
            request.default_max_tokens = self.n_predict if self.n_predict > 0 else checks.INT32_MAX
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
        top = top_count(self.logprobs is not None, max(self.logprobs or 0, self.top_logprobs))
        return self.to_request(request_id, [*self.prompt], top, self.echo)


class ConversationBody(GenerationBody):
    """What every dialect's conversation may tell the template, besides messages and tools."""

    chat_template_kwargs: JsonObject = {}
    documents: Documents = []
    reasoning_effort: OptionalEffort = None
    thinking_token_budget: Count | None = None

    def conversation(
        self,
        messages: list[ChatMessage],
        tools: list[Tool],
        choice: ToolChoice = "auto",
        *,
        continued: bool = False,
        effort: str | None = None,
        thinking: bool | None = None,
        reply: bool = True,
    ) -> m.Chat:
        """Make the prompt. `effort` and `thinking` come from a dialect's own fields."""
        variables: Json = {"add_generation_prompt": reply and not continued}
        if effort := effort or self.reasoning_effort:
            variables["reasoning_effort"] = effort
        if effort == "none" or thinking is not None:
            variables["enable_thinking"] = effort != "none" and thinking
        if self.documents:
            variables["documents"] = self.documents
        chat = make_chat(messages, tools, variables | self.chat_template_kwargs, choice)
        chat.continue_final = continued
        chat.thinking_budget = self.thinking_token_budget
        return chat


class ChatBody(ConversationBody):
    messages: Messages
    tools: Tools = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: TopCount = 0
    truncation: Truncation = Field(
        "disabled", description="`auto` drops the oldest turns until the rest fit."
    )
    add_generation_prompt: bool | None = Field(None, description="Unset: unless continuing.")
    continue_final_message: bool = False

    def chat(self) -> m.Chat:
        continued = self.continue_final_message
        if continued and self.add_generation_prompt:
            raise invalid("continue_final_message", "give it or add_generation_prompt, not both")
        if continued and self.messages[-1].tool_calls:
            raise invalid("continue_final_message", "the last message must have no tool calls")
        reply = self.add_generation_prompt is not False
        chat = self.conversation(
            self.messages, self.tools, self.tool_choice, continued=continued, reply=reply
        )
        chat.parallel_calls = self.parallel_tool_calls
        chat.drop_oldest = self.truncation == "auto"
        return chat

    def message(self, request_id: str) -> m.Request:
        top = top_count(self.logprobs, self.top_logprobs)
        return self.to_request(request_id, [self.chat()], top)


def top_count(logprobs: bool, count: int) -> int | None:
    if count and not logprobs:
        raise invalid("top_logprobs", "it needs logprobs to be true")
    return count if logprobs else None


class PoolingBody(Checked):
    """The fields of every request to embed, rerank or classify."""

    model: str | None = None
    priority: Priority = "normal"
    truncate: bool = Field(False, description="Cut an input that is too long.")
    truncate_prompt_tokens: Annotated[int, Field(ge=-1, le=checks.INT32_MAX), WHOLE] | None = Field(
        None, description="Cut each input to so many tokens; with -1, to the model's limit."
    )
    truncation_side: Literal["left", "right"] = "right"
    prompt_name: Text | None = Field(None, description="One of the model's prompts.")
    instruction: Annotated[Text, Field(max_length=1 << 14)] | None = Field(
        None, description="A prompt to use in place of the model's."
    )
    use_activation: bool | None = Field(None, description="With false, scores are logits.")
    add_special_tokens: bool | None = None
    cache_salt: Salt = ""

    def options(self, task: Task) -> m.PoolingOptions:
        if self.prompt_name is not None and self.instruction is not None:
            raise invalid("prompt_name", "give it or instruction, not both")
        if (length := self.truncate_prompt_tokens) == 0:
            raise invalid("truncate_prompt_tokens", "it must be -1, or at least 1")
        return m.PoolingOptions(
            task=task,
            truncate=self.truncate or length is not None,
            truncate_to=None if length == -1 else length,
            truncate_left=self.truncation_side == "left",
            prompt_name=self.prompt_name,
            instruction=self.instruction,
            activate=self.use_activation,
        )

    def to_request(
        self, request_id: str, prompts: list[m.Prompt], options: m.PoolingOptions
    ) -> m.Request:
        sampling = m.SamplingOptions(seed=0, repetition_penalty=1)
        request = m.Request(request_id, prompts, sampling, max_tokens=0, pooling=options)
        request.add_special_tokens = self.add_special_tokens
        request.cache_salt = self.cache_salt
        request.priority = PRIORITIES[self.priority]
        return request


class EmbeddingBody(PoolingBody):
    input: Prompts
    encoding_format: Annotated[Literal["float", "base64"], ANY_CASE] = "float"
    dimensions: Length | None = None
    use_activation: bool | None = Field(None, description="Overrides `normalize`.")
    normalize: bool | None = Field(None, description="Scale to length 1. Unset: by the model.")

    def message(self, request_id: str) -> m.Request:
        options = self.options("embed")
        options.dimensions = self.dimensions
        if options.activate is None:
            options.activate = self.normalize
        return self.to_request(request_id, [*self.input], options)


class TokenizeBody(Checked):
    """Give `prompt` or `messages`."""

    model: str | None = None
    prompt: Text | None = None
    messages: Messages | None = None
    tools: Tools = []
    tool_choice: ToolChoice = "auto"
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: JsonObject = {}
    documents: Documents = []
    reasoning_effort: OptionalEffort = None
    add_special_tokens: bool | None = Field(None, description="Unset: as when generating.")
    return_token_strs: bool = False

    def message(self, request_id: str) -> m.Tokenize:
        if (self.prompt is None) == (self.messages is None):
            raise invalid("prompt", "give either it or messages")
        prompt = ChatBody.model_construct(**dict(self)).chat() if self.messages else self.prompt
        return tokenize(request_id, prompt or "", self.add_special_tokens, self.return_token_strs)


def tokenize(
    request_id: str, prompt: str | m.Chat, special: bool | None, with_names: bool = False
) -> m.Tokenize:
    name, text = ("messages", prompt.turns) if isinstance(prompt, m.Chat) else ("prompt", prompt)
    if len(text) > checks.MAX_TOKENIZE:
        raise invalid(name, f"must have at most {checks.MAX_TOKENIZE} characters")
    return m.Tokenize(request_id, prompt, special, with_names)


class DetokenizeBody(Checked):
    model: str | None = None
    tokens: Annotated[list[int], PlainValidator(checks.token_ids, json_schema_input_type=list[int])]

    def message(self, request_id: str) -> m.Detokenize:
        if len(self.tokens) > checks.MAX_TOKENIZE:
            raise invalid("tokens", f"must have at most {checks.MAX_TOKENIZE} ids")
        return m.Detokenize(request_id, self.tokens)
