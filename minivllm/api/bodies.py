"""The bodies of requests, each with the message that it becomes."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from minivllm.api import checks, structured
from minivllm.api.checks import WHOLE, Checked, Json, JsonObject, invalid
from minivllm.api.conversation import ChatMessage, Messages, make_chat
from minivllm.api.params import Count, Penalty, Prompts, SamplingFields, Stops, TopCount
from minivllm.api.tools import Tool, ToolChoice, Tools
from minivllm.errors import RequestError
from minivllm.settings.values import ANY_CASE
from minivllm.wire import messages as m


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
