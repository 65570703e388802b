"""Turn a request into a task for one model: tokens, defaults and the context check."""

import bisect
import json
from dataclasses import dataclass

from tokenizers import Tokenizer

from minivllm.errors import RequestError
from minivllm.tokenizer.chat import PLAIN_STOPS, ChatWriter, beginning_at, shortenings
from minivllm.tokenizer.grammar import after_reasoning, schema_grammar, tools_grammar
from minivllm.wire.messages import (
    Answer,
    Chat,
    Detokenize,
    Grammar,
    ModelLoaded,
    Prompt,
    Request,
    Sampling,
    SequenceRequest,
    Tokenize,
    TokenizedRequest,
)

MAX_REQUEST_TOKENS = 2**21  # of prompts, over all choices; each logprob of a prompt counts too
REPLY_ROOM = 512  # the most that dropping turns frees for a reply with no `max_tokens`


@dataclass(frozen=True)
class Encoding:
    tokens: list[int]
    text: str | None
    dropped_messages: int = 0


class Encoder:
    """Its methods may run on several threads at once."""

    def __init__(self, loaded: ModelLoaded, max_output_tokens: int | None) -> None:
        self._model, self._limit = loaded.manifest, loaded.max_model_len
        self._max_output = max_output_tokens or self._limit
        self._tokenizer = Tokenizer.from_file(self._model.tokenizer_file)
        self._longest_token = max(map(len, self._tokenizer.get_vocab()))
        added = self._tokenizer.get_added_tokens_decoder()
        self._added_tokens = {token.content: number for number, token in added.items()}
        self._chat = ChatWriter(self._model)

    def task(self, request: Request) -> TokenizedRequest:
        task = TokenizedRequest(request.id, self._shared(request), [], request.n)
        task.priority, task.trace = request.priority, request.trace
        param = "input" if request.embed else "prompt"
        if isinstance(chat := request.prompts[0], Chat):
            param = "messages"
            task.shared.calling = self._chat.calling(chat)
            task.shared.stop = request.stop + PLAIN_STOPS * self._chat.plain
        copies = request.n * (2 + (task.shared.sampling.logprobs or 0) if request.echo else 1)
        total = 0
        for prompt in request.prompts:
            encoding = self._encode(prompt, request, param)
            self._check_ids(tokens := encoding.tokens, param)
            max_tokens = self._max_tokens(request, len(tokens), param)
            if (total := total + copies * len(tokens)) > MAX_REQUEST_TOKENS:
                cause = f"over {MAX_REQUEST_TOKENS} tokens and logprobs in all; split the request"
                raise RequestError(f"{param}: {cause}", "invalid_value", param)
            task.prompts.append(
                (tokens, max_tokens, self._echo(encoding) if request.echo else None)
            )
            task.shared.dropped_messages = encoding.dropped_messages
            if isinstance(prompt, Chat) and encoding.text:
                task.shared.thinking = self._chat.thinking(encoding.text)
        task.grammar = self._grammar(request, task.shared)
        task.shared.sampling.guided = task.grammar is not None
        return task

    def tokenize(self, asked: Tokenize) -> Answer:
        text, special = asked.prompt, True
        if isinstance(text, Chat):
            text, special = self._chat.write(text, json.loads(text.turns)), self._chat.plain
        tokens = self._ids(text, special if asked.special_tokens is None else asked.special_tokens)
        names = list(map(self._tokenizer.id_to_token, tokens)) if asked.with_names else None
        counts = {"count": len(tokens), "max_model_len": self._limit}
        return Answer(asked.id, counts | {"tokens": tokens, "token_strs": names})

    def detokenize(self, asked: Detokenize) -> Answer:
        if asked.tokens:
            self._check_ids(asked.tokens, "tokens")
        return Answer(asked.id, {"prompt": self._text(asked.tokens)})

    # The batch calls are the ones that release the GIL.
    def _ids(self, text: str, special: bool) -> list[int]:
        [encoded] = self._tokenizer.encode_batch_fast([text], add_special_tokens=special)
        tokens: list[int] = encoded.ids
        return tokens

    def _text(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode_batch([tokens], skip_special_tokens=False)[0]
        return text

    def _echo(self, encoding: Encoding) -> str:
        """Ids may end inside a character, which then comes with the reply."""
        return encoding.text or self._text(encoding.tokens).rstrip("\ufffd")

    def _encode(self, prompt: Prompt, request: Request, param: str) -> Encoding:
        if isinstance(prompt, Chat):
            return self._encode_chat(prompt, request.max_tokens)
        if isinstance(prompt, str):
            return self._encode_text(prompt, True, param)
        return Encoding(prompt, None)

    def _encode_text(self, text: str, special: bool, param: str) -> Encoding:
        # Refuse at once a text that could not fit however it were tokenized.
        if (fewest := len(text) // self._longest_token) > self._limit:
            raise self._too_long(f"the prompt has at least {fewest} tokens", param)
        return Encoding(self._ids(text, special), text)

    def _encode_chat(self, chat: Chat, max_tokens: int | None) -> Encoding:
        """A model's own template writes its own BOS."""
        turns, plain = json.loads(chat.turns), self._chat.plain
        room = self._limit - (max_tokens or min(REPLY_ROOM, self._limit // 4, self._max_output))

        def fits(start: int) -> bool:
            text = self._chat.write(chat, beginning_at(turns, start))
            return len(text) // self._longest_token <= room and len(self._ids(text, plain)) <= room

        kept = turns
        if chat.drop_oldest and not fits(0):
            starts = shortenings(turns)
            kept = beginning_at(turns, starts[bisect.bisect(starts[:-1], False, key=fits)])
        encoding = self._encode_text(self._chat.write(chat, kept), plain, "messages")
        return Encoding(encoding.tokens, encoding.text, len(turns) - len(kept))

    def _shared(self, request: Request) -> SequenceRequest:
        model, dimensions = self._model, 0
        if cause := model.cannot_embed if request.embed else model.cannot_generate:
            action = "embed" if request.embed else "generate"
            raise RequestError(f"this model cannot {action}: {cause}", "unsupported_model", "model")
        if request.embed:
            size = len(model.pooling) * model.decoder["hidden_size"]
            if (dimensions := request.dimensions or size) > size:
                message = f"dimensions: the model's embeddings have {size}"
                raise RequestError(message, "invalid_value", "dimensions")
        sampling = Sampling(**model.sampling | request.sampling)
        if sampling.logit_bias:
            self._check_ids([token for token, _ in sampling.logit_bias], "logit_bias")
        if sampling.logprobs:
            sampling.logprobs = min(sampling.logprobs, model.vocab_size)
        ends = [] if request.ignore_eos else model.eos_tokens
        return SequenceRequest(
            "", model.instance, [], 0, sampling, request.stop, ends, dimensions=dimensions
        )

    def _grammar(self, request: Request, job: SequenceRequest) -> Grammar | None:
        if job.calling and isinstance(chat := request.prompts[0], Chat):
            grammar = tools_grammar(chat, job.calling.style, request.schema, self._added_tokens)
        else:
            grammar = schema_grammar(request.schema) if request.schema else None
        if grammar and request.ignore_eos:
            message = "ignore_eos: a reply that follows a schema must be able to end"
            raise RequestError(message, "invalid_value", "ignore_eos")
        if grammar and job.thinking != "no":
            grammar = after_reasoning(grammar, job.thinking == "begun", self._added_tokens)
        return Grammar(grammar, "tools" if job.calling else "response_format") if grammar else None

    def _check_ids(self, tokens: list[int], param: str) -> None:
        if not tokens:
            raise RequestError(f"{param}: it has no tokens", "invalid_value", param)
        if max(tokens) >= (size := self._model.vocab_size):
            cause = f"the token id {max(tokens)} is outside the vocabulary of {size}"
            raise RequestError(f"{param}: {cause}", "invalid_value", param)

    def _max_tokens(self, request: Request, prompt: int, param: str) -> int:
        room, asked = self._limit - prompt, request.max_tokens
        if room < (asked != 0):
            reply = ", and the reply needs 1" if asked != 0 else ""
            raise self._too_long(f"the prompt has {prompt} tokens{reply}", param)
        if asked is None:
            return min(room, self._max_output, request.default_max_tokens or room)
        if asked > room:
            raise self._too_long(f"the prompt has {prompt} and max_tokens is {asked}", "max_tokens")
        if asked > self._max_output:
            cause = f"{asked} is over this server's max_output_tokens of {self._max_output}"
            raise RequestError(f"max_tokens: {cause}", "invalid_value", "max_tokens")
        return asked

    def _too_long(self, cause: str, param: str) -> RequestError:
        # LangChain knows this error by its first words.
        limit = f"the maximum context length is {self._limit} tokens"
        return RequestError(
            f"the prompt is too long: {limit}, but {cause}", "context_length_exceeded", param
        )
