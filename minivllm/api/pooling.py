"""The bodies of requests for a vector in place of text."""

from typing import Annotated, Literal

from pydantic import Field

from minivllm.api import checks
from minivllm.api.bodies import PRIORITIES, Length, Priority
from minivllm.api.checks import WHOLE, Checked, Text, invalid
from minivllm.api.params import Prompts, Salt
from minivllm.settings.values import ANY_CASE
from minivllm.wire import messages as m
from minivllm.wire.messages.pooling import Task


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
