"""The limits on a request's tokens, and their errors."""

from minivllm.api.checks import invalid
from minivllm.errors import RequestError

MAX_REQUEST_TOKENS = 2**21  # of prompts, over all choices; each logprob of a prompt counts too


def check_ids(tokens: list[int], vocab_size: int, param: str) -> None:
    if not tokens:
        raise invalid(param, "it has no tokens")
    if (token := max(tokens)) >= vocab_size:
        raise invalid(param, f"the token id {token} is outside the vocabulary of {vocab_size}")


def check_total(total: int, param: str) -> None:
    if total > MAX_REQUEST_TOKENS:
        cause = f"over {MAX_REQUEST_TOKENS} tokens and logprobs in all; split the request"
        raise invalid(param, cause)


def too_long(limit: int, cause: str, param: str) -> RequestError:
    # LangChain knows this error by its first words.
    message = f"the prompt is too long: the maximum context length is {limit} tokens, but {cause}"
    return RequestError(message, "context_length_exceeded", param)
