"""The Python API. It drives the server's own stages in this process, with no sockets."""

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import structlog

from minivllm.errors import RequestError
from minivllm.local_ring import LocalRing
from minivllm.logs import configure_logs
from minivllm.params import SamplingParams, make_request
from minivllm.settings import EngineSettings, load_settings
from minivllm.wire import messages as m

Prompt = str | list[int]


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]  # every token sampled, an ending one included
    finish_reason: m.FinishReason
    prompt_tokens: int
    cached_tokens: int
    seed: int


class LLM:
    """A loaded model. `settings` are the server's, less those about serving; also `config`."""

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        chosen = load_settings(EngineSettings, {"model": model, **settings})
        if not structlog.is_configured():
            configure_logs(chosen.log_level, chosen.log_format)
        self._ring = LocalRing(chosen)
        self._ids = itertools.count(1)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
    ) -> list[Completion]:
        """Complete the prompts together. `params` is one for all, or one for each."""
        several = _several(prompts)
        each = params if isinstance(params, Sequence) else [params] * len(several)
        if len(each) != len(several):
            raise RequestError(f"{len(several)} prompts need as many params, not {len(each)}")
        requests = [self._request(*pair) for pair in zip(several, each, strict=True)]
        pieces: dict[str, list[tuple[int, str]]] = {request.id: [] for request in requests}
        endings: dict[str, m.Ending] = {}
        for request_id, token, text, ending in self._ring.run(requests):
            pieces[request_id].append((token, text))
            if ending:
                endings[request_id] = ending
        return [_completion(r, pieces[r.id], endings[r.id]) for r in requests]

    def stream(self, prompt: Prompt, params: SamplingParams | None = None) -> Iterator[str]:
        """Yield the text as it is made. Closing the iterator stops the work."""
        request = self._request(prompt, params)
        return (text for _, _, text, _ in self._ring.run([request]) if text)

    def _request(self, prompt: Prompt, params: SamplingParams | None) -> m.Request:
        return make_request(f"req-{next(self._ids)}", prompt, params or SamplingParams())


def _several(prompts: Any) -> list[Prompt]:
    if isinstance(prompts, str):
        return [prompts]
    listed = list(prompts)
    return [listed] if listed and isinstance(listed[0], int) else listed


def _completion(request: m.Request, pieces: list[tuple[int, str]], end: m.Ending) -> Completion:
    text, tokens = "".join(text for _, text in pieces), [token for token, _ in pieces]
    return Completion(text, tokens, end.reason, end.prompt_tokens, end.cached_tokens, request.seed)
