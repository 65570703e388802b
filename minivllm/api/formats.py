"""Whole replies as JSON, in OpenAI's form and in the native one."""

import base64
import time
from dataclasses import dataclass, field
from typing import cast

from minivllm.api import logprobs, shapes
from minivllm.api.results import Choice, total_usage
from minivllm.errors import RequestError
from minivllm.wire.messages import FinishInfo, Logprob, Request


def error_json(error: RequestError) -> shapes.Error:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {
        "error": {"message": str(error), "type": kind, "code": error.code, "param": error.param}
    }


@dataclass(frozen=True)
class Format:
    request: Request
    model: str
    native: bool
    as_base64: bool = False
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def seed(self) -> int:
        return self.request.sampling.seed

    def head(self, kind: str) -> shapes.Head:
        return {"id": self.request.id, "object": kind, "created": self.created, "model": self.model}

    def reason(self, finish: FinishInfo | None) -> shapes.Reason | None:
        if finish is None:
            return None
        return "stop" if finish.reason == "stop_sequence" and not self.native else finish.reason

    def text_choice(
        self, index: int, text: str, entries: list[Logprob] | None, finish: FinishInfo | None
    ) -> shapes.TextChoice:
        found = (
            logprobs.for_text(entries or []) if self.request.sampling.logprobs is not None else None
        )
        return {
            "index": index,
            "text": text,
            "logprobs": found,
            "finish_reason": self.reason(finish),
        }

    def chat_logprobs(self, entries: list[Logprob] | None) -> shapes.ChatLogprobs | None:
        wanted = self.request.sampling.logprobs is not None
        return {"content": logprobs.for_chat(entries or [])} if wanted else None

    def completion(self, choices: list[Choice]) -> shapes.Completion:
        listed = [self.text_choice(i, c.text, c.logprobs, c.finish) for i, c in enumerate(choices)]
        used = total_usage(choices, self.request.n)
        return {**self.head("text_completion"), "choices": listed, "usage": used}

    def native_completion(self, choices: list[Choice]) -> shapes.NativeCompletion:
        reply, text = self.completion(choices), choices[0].text
        count = reply["usage"]["completion_tokens"]
        return {
            **reply,
            "text": text,
            "generated": text,
            "tokens_generated": count,
            "seed": self.seed,
        }

    def chat(self, choices: list[Choice]) -> shapes.ChatCompletion:
        reply = cast(shapes.ChatCompletion, self.head("chat.completion"))
        reply["choices"] = [
            self._chat_choice(index, choice) for index, choice in enumerate(choices)
        ]
        reply["usage"] = total_usage(choices, self.request.n)
        if self.native:
            reply["seed"] = self.seed
        if dropped := choices[0].finish.dropped_messages:
            reply["dropped_messages"] = dropped
        return reply

    def embeddings(self, choices: list[Choice]) -> shapes.Embeddings:
        count = total_usage(choices, 1)["prompt_tokens"]
        vectors = (
            base64.b64encode(c.embedding).decode() if self.as_base64 else c.vector()
            for c in choices
        )
        return {
            **self.head("list"),
            "data": [
                {"object": "embedding", "index": i, "embedding": v} for i, v in enumerate(vectors)
            ],
            "usage": {"prompt_tokens": count, "total_tokens": count},
        }

    def _chat_choice(self, index: int, choice: Choice) -> shapes.ChatChoice:
        message: shapes.AssistantMessage = {"role": "assistant", "content": choice.text}
        if choice.reasoning:
            message["reasoning_content"] = choice.reasoning
        if choice.calls:
            message["content"] = choice.text or None
            message["tool_calls"] = [
                {
                    "id": c.id,
                    "type": "function",
                    "function": {"name": c.name, "arguments": c.arguments},
                }
                for c in choice.calls
            ]
        entries, reason = self.chat_logprobs(choice.logprobs), self.reason(choice.finish)
        return {"index": index, "message": message, "logprobs": entries, "finish_reason": reason}
