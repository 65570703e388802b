"""The Python API. `LLM` drives the server's own stages in this process, with no sockets."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import structlog

from minivllm.api.bodies import ChatBody, CompletionBody
from minivllm.api.checks import invalid
from minivllm.api.params import SamplingParams
from minivllm.api.pooling import EmbeddingBody
from minivllm.api.results import Choice, ToolCall, token_text
from minivllm.errors import RequestError
from minivllm.local_ring import LocalRing
from minivllm.settings import EngineSettings, load_settings
from minivllm.utils.logs import configure_logs
from minivllm.wire.messages import Request, parts

Prompt = str | list[int]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


@dataclass(frozen=True)
class TokenLogprob:
    token_id: int
    token: str
    logprob: float | None  # None for a prompt's first token
    top: dict[int, float]  # the likeliest ids, best first


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]  # every token sampled, an end token included
    finish_reason: parts.FinishReason
    prompt_tokens: int
    cached_tokens: int
    seed: int
    logprobs: list[TokenLogprob] | None = None  # with `echo`, the prompt's come first
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning_content: str = ""


class LLM:
    """A loaded model. `settings` are the server's, less those about serving; also `config`."""

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        chosen = load_settings(EngineSettings, {"model": model, **settings})
        if not structlog.is_configured():
            configure_logs(chosen.log_level, chosen.log_format)
        self._ring = LocalRing(chosen)
        self._ids = map("req-{}".format, itertools.count(1))

    def generate(
        self, prompts: Prompt | Sequence[Prompt], params: Params = None
    ) -> list[Completion]:
        """Complete the prompts together. `params` is one for all, or one for each.

        The result has `n` completions for the first prompt, then those for the next.
        """
        return self._complete(list(map(_checked, _several(prompts, int))), params)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        truncation: Literal["auto", "disabled"] = "disabled",
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        thinking_token_budget: int | None = None,
    ) -> list[Completion]:
        """Reply to one conversation or several, as `generate` does. Arguments are as over HTTP."""
        shared = {
            "tools": list(tools),
            "tool_choice": tool_choice,
            "parallel_tool_calls": parallel_tool_calls,
            "truncation": truncation,
            "chat_template_kwargs": chat_template_kwargs,
            "continue_final_message": continue_final_message,
            "thinking_token_budget": thinking_token_budget,
        }
        conversations = _several(messages, Mapping)
        bodies = [ChatBody.check(shared | {"messages": each}) for each in conversations]
        return self._complete([body.chat() for body in bodies], params)

    def embed(
        self, inputs: Prompt | Sequence[Prompt], *, dimensions: int | None = None
    ) -> list[list[float]]:
        """Return a unit vector for each input."""
        bodies = [{"input": [each], "dimensions": dimensions} for each in _several(inputs, int)]
        requests = [EmbeddingBody.check(body).message(next(self._ids)) for body in bodies]
        return [choice.vector() for _, choice in self._run(requests)]

    def stream(self, prompt: Prompt, params: SamplingParams | None = None) -> Iterator[str]:
        """Yield the text as it is made. Closing the iterator stops the work."""
        if params and (params.n > 1 or params.logprobs is not None):
            raise invalid("n" if params.n > 1 else "logprobs", "a stream is one text; use generate")
        return self._texts(self._request(_checked(prompt), params))

    def _texts(self, request: Request) -> Iterator[str]:
        for _, output, _ in self._ring.run([request]):
            if isinstance(output, RequestError):
                raise output
            if output.text:
                yield output.text

    def _request(self, prompt: parts.Prompt, params: SamplingParams | None) -> Request:
        params = params or SamplingParams()
        return params.to_request(next(self._ids), [prompt], params.logprobs, params.echo)

    def _complete(self, prompts: list[parts.Prompt], params: Params) -> list[Completion]:
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise RequestError(f"{len(prompts)} prompts need as many params, not {len(each)}")
        requests = list(map(self._request, prompts, each))
        return [_completion(request, choice) for request, choice in self._run(requests)]

    def _run(self, requests: list[Request]) -> list[tuple[Request, Choice]]:
        found: dict[str, list[Choice]] = {}
        with contextlib.closing(self._ring.gather(requests)) as results:
            for request, result in results:
                if isinstance(result, RequestError):
                    raise result
                found[request.id] = result
        return [(request, choice) for request in requests for choice in found[request.id]]


def _several(given: Any, item: type) -> list[Any]:
    """Return a list of inputs. A string, or a list whose items are `item`s, is a single input."""
    if isinstance(given, str):
        return [given]
    listed = list(given)
    return [listed] if listed and isinstance(listed[0], item) else listed


def _checked(prompt: Any) -> parts.Prompt:
    body = CompletionBody.check({"prompt": [prompt] if isinstance(prompt, list) else prompt})
    return body.prompt[0]


def _completion(request: Request, choice: Choice) -> Completion:
    entries = [
        TokenLogprob(e.token_id, token_text(e.token_bytes), e.logprob, {t: v for t, _, v in e.top})
        for e in choice.logprobs
    ]
    return Completion(
        text=choice.text,
        token_ids=choice.tokens,
        finish_reason=choice.finish.reason,
        prompt_tokens=choice.finish.prompt_tokens,
        cached_tokens=choice.finish.cached_tokens,
        seed=request.sampling.seed,
        logprobs=None if request.sampling.logprobs is None else entries,
        tool_calls=choice.calls,
        reasoning_content=choice.reasoning,
    )
