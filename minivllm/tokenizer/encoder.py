"""Turn a request into a job for one model: tokens, defaults and the context check."""

from tokenizers import Tokenizer

from minivllm.errors import RequestError
from minivllm.wire.messages import Job, ModelLoaded, Request, Sampling


class Encoder:
    def __init__(self, loaded: ModelLoaded, max_output_tokens: int | None) -> None:
        self._manifest, self._limit = loaded.manifest, loaded.max_model_len
        self._max_output = max_output_tokens or self._limit
        self._tokenizer = Tokenizer.from_file(loaded.manifest.tokenizer_file)
        self._longest_token = max(map(len, self._tokenizer.get_vocab()))

    def check_length(self, text: str) -> None:
        """Refuse at once a text that could not fit however it were tokenized."""
        if (fewest := len(text) // self._longest_token) > self._limit:
            raise self._too_long(f"the prompt has at least {fewest} tokens", "prompt")

    def encode(self, text: str) -> list[int]:
        # The batch call is the one that releases the GIL.
        tokens: list[int] = self._tokenizer.encode_batch_fast([text])[0].ids
        return tokens

    def job(self, request: Request, tokens: list[int]) -> Job:
        model = self._manifest
        if not tokens:
            raise RequestError("prompt: it has no tokens", "invalid_value", "prompt")
        if max(tokens) >= model.vocab_size:
            cause = f"the token id {max(tokens)} is outside the vocabulary of {model.vocab_size}"
            raise RequestError(f"prompt: {cause}", "invalid_value", "prompt")
        sampling = Sampling(
            model.temperature if request.temperature is None else request.temperature,
            model.top_k if request.top_k is None else request.top_k,
            model.top_p if request.top_p is None else request.top_p,
            request.seed,
        )
        max_tokens = self._max_tokens(request, len(tokens))
        end_tokens = [] if request.ignore_eos else model.eos_tokens
        return Job(
            request.id, model.instance, tokens, max_tokens, sampling, request.stop, end_tokens
        )

    def _max_tokens(self, request: Request, prompt: int) -> int:
        room, asked = self._limit - prompt, request.max_tokens
        if room < 1:
            raise self._too_long(f"the prompt has {prompt} tokens, and the reply needs 1", "prompt")
        if asked is None:
            return min(room, self._max_output, request.default_max_tokens or room)
        if asked > room:
            raise self._too_long(f"the prompt has {prompt} and max_tokens is {asked}", "max_tokens")
        if asked > self._max_output:
            cause = f"{asked} is over this server's max_output_tokens of {self._max_output}"
            raise RequestError(f"max_tokens: {cause}", "invalid_value", "max_tokens")
        return asked

    def _too_long(self, cause: str, param: str) -> RequestError:
        message = f"the maximum context length is {self._limit} tokens, but {cause}"
        return RequestError(message, "context_length_exceeded", param)
