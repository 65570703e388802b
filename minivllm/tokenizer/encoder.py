"""Tokenize a request for one model, fill in the model's defaults, and check that it fits."""

import bisect
import json
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import msgspec
from tokenizers import Tokenizer

from minivllm.api.checks import invalid
from minivllm.errors import RequestError
from minivllm.tokenizer.chat.model import ChatModel, truncate_turns, truncation_points
from minivllm.tokenizer.grammars.reply import ReplyGrammar
from minivllm.tokenizer.images.processor import ImageProcessor, Picture, Placed
from minivllm.tokenizer.limits import check_ids, check_total, too_long
from minivllm.tokenizer.model_info import model_info
from minivllm.tokenizer.pooling import PoolingEncoder
from minivllm.wire import messages as m

FEW_IDS = 32
LONG_ANSWER = 1 << 14  # tokens
REPLY_ROOM = 512  # the most that dropping turns frees for a reply with no `max_tokens`


class Encoding(NamedTuple):
    tokens: list[int]
    text: str | None
    images: Sequence[Placed] = ()
    dropped_messages: int = 0


class Encoder:
    """One model's tokenizer and chat template. Several threads may use it at once."""

    def __init__(
        self,
        loaded: m.ModelLoaded,
        max_output_tokens: int | None,
        template: str | None = None,
        media_hosts: Collection[str] = (),
    ) -> None:
        self._model = loaded.manifest
        self._limit = loaded.max_model_len
        self._max_output = max_output_tokens or self._limit
        self._tokenizer = Tokenizer.from_file(self._model.tokenizer_file)
        self._longest_token = max(map(len, self._tokenizer.get_vocab()))
        self._chat = ChatModel(self._model, self._tokenizer, template)
        self._pooling = PoolingEncoder(loaded, self._tokenizer, template)
        self._images = ImageProcessor(self._model, self._tokenizer, media_hosts)
        self.info = model_info(self._model, self._chat)

    def encode(self, request: m.Request) -> m.TokenizedRequest:
        shared = self._shared(request)
        if request.pooling:
            return self._pooling.encode(request, shared)
        prompts: list[tuple[list[int], int, str | None]] = []
        is_chat = isinstance(request.prompts[0], m.Chat)
        param = "messages" if is_chat else "prompt"
        copies = request.n * (2 + (shared.sampling.logprobs or 0) if request.echo else 1)
        total = 0
        for prompt in request.prompts:
            encoding = self._encode_prompt(prompt, request, param)
            tokens, text, images, shared.dropped_messages = encoding
            self._check_ids(tokens, param)
            shared.max_tokens = self._max_tokens(request, len(tokens), param)
            check_total(total := total + copies * len(tokens), param)
            if request.echo and not text:  # a character that the ids leave open comes in the reply
                text = self._text(tokens).rstrip("\ufffd")
            prompts.append((tokens, shared.max_tokens, text if request.echo else None))
        grammar = self._grammar(request, shared, (text or "") if is_chat else None)
        shared.sampling.guided = grammar is not None
        shared.images, pixels = self._images.prepare(images, shared.cache_salt)
        return m.TokenizedRequest(
            request.id,
            shared,
            prompts,
            request.n,
            grammar,
            request.priority,
            request.trace,
            pixels=pixels,
        )

    def tokenize(self, request: m.Tokenize) -> m.Answer:
        text = request.prompt
        special = isinstance(text, str) or self._chat.plain
        pictures = []
        if isinstance(text, m.Chat):
            pictures = self._images.open(text.images)
            text = self._chat.render(text, json.loads(text.turns))
        if request.special_tokens is not None:
            special = request.special_tokens
        tokens = self._encoding(text, special, pictures).tokens
        names = list(map(self._tokenizer.id_to_token, tokens)) if request.with_names else None
        counts = {"count": len(tokens), "max_model_len": self._limit}
        lists: dict[str, Any] = {"tokens": tokens, "token_strs": names}
        if len(tokens) > LONG_ANSWER:
            lists = {name: msgspec.json.encode(value) for name, value in lists.items()}
        return m.Answer(request.id, counts | lists)

    def detokenize(self, request: m.Detokenize) -> m.Answer:
        if request.tokens:
            self._check_ids(request.tokens, "tokens")
        return m.Answer(request.id, {"prompt": self._text(request.tokens)})

    # The batch calls are the ones that release the GIL.
    def _ids(self, text: str, special: bool) -> list[int]:
        [encoded] = self._tokenizer.encode_batch_fast([text], add_special_tokens=special)
        tokens: list[int] = encoded.ids
        return tokens

    def _encoding(self, text: str, special: bool, pictures: Sequence[Picture]) -> Encoding:
        if not pictures:
            return Encoding(self._ids(text, special), text)
        tokens, placed = self._images.tokenize(text, special, pictures)
        return Encoding(tokens, text, placed)

    def _text(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode_batch([tokens], skip_special_tokens=False)[0]
        return text

    def _encode_prompt(self, prompt: m.Prompt, request: m.Request, param: str) -> Encoding:
        if isinstance(prompt, m.Chat):
            return self._encode_chat(prompt, request)
        if isinstance(prompt, list):
            return Encoding(prompt, None)
        assert isinstance(prompt, str)
        return self._encode_text(prompt, request.add_special_tokens is not False, param)

    def _encode_text(
        self, text: str, special: bool, param: str, pictures: Sequence[Picture] = ()
    ) -> Encoding:
        # Refuse at once a text that could not fit however it were tokenized.
        if (fewest := len(text) // self._longest_token) > self._limit:
            raise too_long(self._limit, f"the prompt has at least {fewest} tokens", param)
        return self._encoding(text, special, pictures)

    def _encode_chat(self, chat: m.Chat, request: m.Request) -> Encoding:
        """Render and tokenize a chat. A BOS is added only if the model has no template."""
        turns = json.loads(chat.turns)
        pictures = self._images.open(chat.images)
        special = (
            self._chat.plain if request.add_special_tokens is None else request.add_special_tokens
        )
        asked = request.max_tokens if (request.max_tokens or 0) < self._limit else None
        room = self._limit - (asked or min(REPLY_ROOM, self._limit // 4, self._max_output))

        def fits(start: int) -> bool:
            text = self._chat.render(chat, truncate_turns(turns, start))
            if len(text) // self._longest_token > room:
                return False
            return len(self._encoding(text, special, pictures).tokens) <= room

        kept = turns
        if chat.drop_oldest and not fits(0):
            starts = truncation_points(turns)
            kept = truncate_turns(turns, starts[bisect.bisect(starts[:-1], False, key=fits)])
        encoding = self._encode_text(self._chat.render(chat, kept), special, "messages", pictures)
        return encoding._replace(dropped_messages=len(turns) - len(kept))

    def _shared(self, request: m.Request) -> m.SequenceRequest:
        """Return the fields that all of a request's sequences have in common."""
        model = self._model
        if model.cannot_generate and not request.pooling:
            message = f"this model cannot generate: {model.cannot_generate}"
            raise RequestError(message, "unsupported_model", "model")
        sampling = m.Sampling(**model.sampling | msgspec.to_builtins(request.sampling))
        if sampling.logit_bias:
            self._check_ids([token for token, _ in sampling.logit_bias], "logit_bias")
        allowed = request.sampling.allowed_token_ids or []
        for param, ids in (
            ("allowed_token_ids", allowed),
            ("stop_token_ids", request.stop_token_ids),
        ):
            if ids:
                self._check_ids(ids, param)
        if allowed and set(allowed) <= set(model.missing_tokens):
            raise invalid("allowed_token_ids", "the tokenizer has none of them")
        if len(allowed) > FEW_IDS:  # each choice takes them to its worker and to the detokenizer
            sampling.allowed_token_ids = _as_bits(allowed)
        if sampling.logprobs:
            sampling.logprobs = min(sampling.logprobs, model.vocab_size)
        ends = ([] if request.ignore_eos else model.eos_tokens) + request.stop_token_ids
        shared = m.SequenceRequest("", model.instance, [], 0, sampling, request.stop, ends)
        shared.caller = request.caller
        shared.adapter = request.adapter_digest
        if request.caller or request.cache_salt:  # no salt can stand for another caller
            shared.cache_salt = json.dumps([request.caller, request.cache_salt])
        shared.skip_special_tokens = request.skip_special_tokens
        shared.include_stop = request.include_stop
        return shared

    def _grammar(
        self, request: m.Request, shared: m.SequenceRequest, chat_prompt: str | None
    ) -> m.Grammar | None:
        if chat_prompt is not None:
            text = self._chat.prepare(request, chat_prompt, shared)
        elif request.schema:
            text = ReplyGrammar(m.Markup(), {}, [], request.schema).text()
        else:
            return None
        if not text:
            return None
        if request.ignore_eos:
            raise invalid("ignore_eos", "a reply that follows a schema must be able to end")
        if shared.sampling.allowed_token_ids:
            raise invalid("allowed_token_ids", "it cannot be combined with a schema")
        return m.Grammar(
            text, "tools" if shared.calling or not request.schema else request.schema.param
        )

    def _check_ids(self, tokens: list[int], param: str) -> None:
        check_ids(tokens, self._model.vocab_size, param)

    def _max_tokens(self, request: m.Request, prompt: int, param: str) -> int:
        room = self._limit - prompt
        asked = request.max_tokens
        if room < (asked != 0):
            reply = ", and the reply needs 1" if asked != 0 else ""
            raise too_long(self._limit, f"the prompt has {prompt} tokens{reply}", param)
        if asked is None:
            return min(room, self._max_output, request.default_max_tokens or room)
        if param == "messages":  # agents ask for far more than a small context has
            asked = min(asked, room)
        if asked > room:
            raise too_long(
                self._limit, f"the prompt has {prompt} and max_tokens is {asked}", "max_tokens"
            )
        if asked > self._max_output:
            cause = f"{asked} is over this server's max_output_tokens of {self._max_output}"
            raise invalid("max_tokens", cause)
        return asked


def _as_bits(ids: list[int]) -> bytes:
    bits = bytearray(max(ids) // 8 + 1)
    for token in ids:
        bits[token // 8] |= 1 << token % 8
    return bytes(bits)
