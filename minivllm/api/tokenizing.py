"""The bodies of requests that need only the tokenizer."""

from typing import Annotated

from pydantic import Field, PlainValidator

from minivllm.api import checks
from minivllm.api.bodies import ChatBody, Documents, OptionalEffort
from minivllm.api.checks import Checked, JsonObject, Text, invalid
from minivllm.api.conversation import Messages
from minivllm.api.tools import ToolChoice, Tools
from minivllm.wire import messages as m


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
