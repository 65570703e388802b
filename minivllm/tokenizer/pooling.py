"""Tokenize a request to embed, rerank or classify: the model's prompts, pairs, and cutting."""

import functools
from dataclasses import dataclass

from tokenizers import Tokenizer

from minivllm.api.checks import invalid
from minivllm.errors import RequestError
from minivllm.tokenizer.chat.template import ChatTemplate
from minivllm.tokenizer.framing import Framing, cut, share_room
from minivllm.tokenizer.limits import check_ids, check_total, too_long
from minivllm.wire import messages as m
from minivllm.wire.messages.pooling import PoolingOptions, PoolingTask, Task

CHARACTERS_PER_TOKEN = 8  # a first guess at how much of a long text is worth tokenizing
MARGIN = 128  # tokens at the end of a part of a text, which the rest could change
MARK = "\ue000"  # stands for the document, to find what a template writes after it


def why_not(model: m.Manifest, task: Task) -> str:
    """Return the reason why a model cannot do a task, or "" if it can."""
    classifier = model.pooler.classifier
    if task == "embed":
        return model.cannot_embed
    if classifier is None:
        return "it has no head that gives scores; use a cross-encoder, a reranker or a classifier"
    if task == "rerank" and (count := len(classifier.labels)) > 1:
        return f"it gives {count} scores for a text, and not one; use /classify"
    if task == "classify" and classifier.contrast:
        return "it scores only pairs of a query and a document; use /v1/rerank"
    return ""


class PoolingEncoder:
    """One model's tokenizer, for requests that have `pooling`. Threads may share it."""

    def __init__(
        self, loaded: m.ModelLoaded, tokenizer: Tokenizer, template: str | None = None
    ) -> None:
        """`template` is the setting `chat_template`, which a reranker uses for its pairs."""
        self._model = model = loaded.manifest
        self._limit = loaded.max_model_len
        self._tokenizer = tokenizer
        self._single = Framing.of(tokenizer, pair=False)
        self._pair = Framing.of(tokenizer, pair=True) if model.pooler.classifier else Framing()
        source = model.pooler.classifier and (template or model.pooler.classifier.pair_template)
        self._template = ChatTemplate(source, model.special_tokens) if source else None

    def encode(self, request: m.Request, shared: m.SequenceRequest) -> m.TokenizedRequest:
        options = request.pooling
        assert options
        if cause := why_not(self._model, options.task):
            message = f"this model cannot {options.task}: {cause}"
            raise RequestError(message, "unsupported_model", "model")
        shared.dimensions = self._dimensions(options)
        shared.whole = self._model.pooler.bidirectional
        inputs = self._inputs(options, request.add_special_tokens is not False)
        result = m.TokenizedRequest(
            request.id, shared, [], 1, None, request.priority, request.trace
        )
        total = 0
        for index, prompt in enumerate(request.prompts):
            tokens, first, second_text = inputs.encode(index, prompt)
            check_ids(tokens, self._model.vocab_size, inputs.param)
            check_total(total := total + len(tokens), inputs.param)
            result.prompts.append((tokens, 0, None))
            result.pooling.append(self._task(options, len(tokens), first, second_text))
        return result

    def _inputs(self, options: PoolingOptions, special: bool) -> "Inputs":
        if (limit := options.truncate_to or self._limit) > self._limit:
            cause = f"{limit} is over the model's limit of {self._limit} tokens"
            raise invalid("truncate_prompt_tokens", cause)
        framing = self._pair if options.task == "rerank" else self._single
        framing = framing if special and not self._has_template(options) else Framing()
        template = self._template if self._has_template(options) else None
        return Inputs(self._tokenizer, options, limit, self._prompt(options), framing, template)

    def _has_template(self, options: PoolingOptions) -> bool:
        return options.task == "rerank" and self._template is not None

    def _prompt(self, options: PoolingOptions) -> str:
        config = self._model.pooler
        if options.instruction is not None:
            return options.instruction
        if options.prompt_name is None:
            return config.default_prompt
        if options.prompt_name not in config.prompts:
            names = ", ".join(map(repr, config.prompts)) or "none"
            raise invalid("prompt_name", f"the model has no such prompt; it has {names}")
        return config.prompts[options.prompt_name]

    def _dimensions(self, options: PoolingOptions) -> int:
        model = self._model
        if options.task != "embed" and model.pooler.classifier:
            return len(model.pooler.classifier.labels)
        widths = [layer.outputs for layer in model.pooler.layers if layer.outputs]
        size: int = widths[-1] if widths else len(model.pooling) * model.decoder["hidden_size"]
        if (options.dimensions or size) > size:
            raise invalid("dimensions", f"the model's embeddings have {size}")
        return options.dimensions or size

    def _task(
        self, options: PoolingOptions, length: int, after_prompt: int, second_text: int
    ) -> PoolingTask:
        config = self._model.pooler
        classifier = config.classifier if options.task != "embed" else None
        first = 0 if config.include_prompt else min(after_prompt, length - 1)
        modes = classifier.pooling if classifier else self._model.pooling
        if modes == ["lasttoken"]:
            first = length - 1
        by_default = bool(classifier) or config.normalize
        activate = by_default if options.activate is None else options.activate
        return PoolingTask(bool(classifier), activate, first, second_text * config.token_types)


@dataclass
class Inputs:
    """Encodes the inputs of one request."""

    tokenizer: Tokenizer
    options: PoolingOptions
    limit: int
    prompt: str  # goes before each text or query, or to a template as its system message
    framing: Framing
    template: ChatTemplate | None

    def __post_init__(self) -> None:
        self.param = "documents" if self.options.task == "rerank" else "input"
        self._query_ids = functools.lru_cache(1)(self._ids)  # all pairs have the same query
        self._prompt_length = len(self._ids(self.prompt)) if self.prompt else 0

    def encode(self, index: int, given: m.Prompt) -> tuple[list[int], int, int]:
        """Return the tokens, where the prompt ends, and where a pair's second text begins."""
        if isinstance(given, list):
            if self.options.prompt_name or self.options.instruction:
                raise invalid("input", "token ids are used as they are, so they take no prompt")
            return self._fit(index, given, 0), 0, 0
        after_prompt = self._prompt_length and len(self.framing.before) + self._prompt_length
        if isinstance(given, str):
            tokens = self._fit(index, self._ids(self.prompt + given), self.framing.size)
            return self.framing.around(tokens, []), after_prompt, 0
        assert isinstance(given, m.Pair)
        if self.template:
            return self._from_template(index, given, self.template), 0, 0
        query, document = self._query_ids(self.prompt + given.query), self._document(given)
        room = self._room(index, len(query) + len(document), self.framing.size)
        lengths = share_room(len(query), len(document), room)
        query = cut(query, lengths[0], self.options.truncate_left)
        document = cut(document, lengths[1], self.options.truncate_left)
        second_text = len(self.framing.before) + len(query) + len(self.framing.between)
        return self.framing.around(query, document), after_prompt, second_text

    def _document(self, pair: m.Pair) -> list[int]:
        most = self.options.document_tokens
        tokens = self._ids(pair.document)
        return cut(tokens, most, self.options.truncate_left) if most else tokens

    def _from_template(self, index: int, pair: m.Pair, template: ChatTemplate) -> list[int]:
        """Only the document is cut, since the model needs the question that ends its prompt."""
        tokens = self._ids(self._render(template, pair.query, pair.document))
        if len(tokens) <= self.limit and not self.options.document_tokens:
            return tokens
        before, _, after = self._render(template, pair.query, MARK).rpartition(MARK)
        framing = Framing(self._query_ids(before.rstrip(" ")), [], self._ids(after))
        space = before[len(before.rstrip(" ")) :]  # it belongs to the document's first token
        document = self._document(m.Pair("", space + pair.document))
        return framing.around(self._fit(index, document, framing.size), [])

    def _render(self, template: ChatTemplate, query: str, document: str) -> str:
        turns = {"system": self.prompt, "query": query, "document": document}
        if not self.prompt:
            del turns["system"]
        messages = [{"role": role, "content": text} for role, text in turns.items()]
        text = template.render(messages, add_generation_prompt=False)
        if self.options.instruction and self.options.instruction.strip() not in text:
            raise invalid("instruction", "the model's template has no place for one")
        return text

    def _fit(self, index: int, tokens: list[int], fixed: int) -> list[int]:
        return cut(tokens, self._room(index, len(tokens), fixed), self.options.truncate_left)

    def _room(self, index: int, length: int, fixed: int) -> int:
        """Return the room beside `fixed` tokens, or refuse an input that may not be cut to it."""
        room = self.limit - fixed
        name = f"{self.param}[{index}]"
        if length > room and not self.options.truncate:
            count = f"{'at least ' * (length > self.limit + MARGIN)}{length + fixed}"
            cause = f"{name} makes a prompt of {count} tokens; set truncate to cut it"
            raise too_long(self.limit, cause, self.param)
        if length > room and room < 1:
            cause = f"{name} comes with {fixed} tokens that cannot be cut"
            raise too_long(self.limit, cause, self.param)
        return room

    def _ids(self, text: str) -> list[int]:
        """Tokenize a text, or of a long one a part that has more tokens than can be kept."""
        enough = self.limit + MARGIN
        size = enough * CHARACTERS_PER_TOKEN
        while True:
            part = text[-size:] if self.options.truncate_left else text[:size]
            [encoded] = self.tokenizer.encode_batch_fast([part], add_special_tokens=False)
            if size >= len(text) or len(encoded) > enough:
                tokens: list[int] = encoded.ids
                return tokens
            size *= 2
