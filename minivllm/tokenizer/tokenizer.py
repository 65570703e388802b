"""The tokenizer stage: short prompts are encoded on its loop, and long ones on threads."""

from collections.abc import Mapping

from minivllm.errors import RequestError
from minivllm.settings import EngineSettings
from minivllm.tokenizer.encoder import Encoder
from minivllm.tokenizer.encoders import Encoders
from minivllm.tokenizer.faults import report_bug, try_loading
from minivllm.wire import codec
from minivllm.wire import messages as m
from minivllm.wire.loop import Defer, Stage

INLINE_SIZE = 1000  # characters or ids; below this, a thread would cost more than the work
# A schema or a tool counts as that much, since even a short one may be slow to check.

Outcome = m.TokenizedRequest | m.Answer | m.RequestFailed


class TokenizerStage(Stage):
    def __init__(
        self,
        settings: Mapping[str, EngineSettings],
        defer: Defer,
        defer_images: Defer | None = None,
    ) -> None:
        """`settings` has each model's, by alias. Images have their threads, to hold up no text."""
        self._encoders = Encoders(settings)
        self._defer = defer
        self._defer_images = defer_images or defer
        self._encoding: dict[str, bool] = {}  # requests on threads: True if for the scheduler
        self._to_admit: dict[str, m.TokenizedRequest] = {}
        self._more_follow = False  # as the last Admit said

    def begin_epoch(self, epoch: m.Epoch) -> None:
        self._encoding.clear()
        self._to_admit.clear()
        self._more_follow = False
        self._encoders.models |= {each.manifest.instance: each for each in epoch.models}

    def handle(self, message: m.Message, now: float) -> list[m.Outgoing]:
        match message:
            case m.Request() | m.Tokenize() | m.Detokenize():
                has_images = _has_images(message)
                is_quick = _size(message) <= INLINE_SIZE and not has_images
                if is_quick and message.instance in self._encoders.built:
                    return self._forward(_encode_or_fail(self._encoders, message))
                self._encoding[message.id] = isinstance(message, m.Request)
                defer = self._defer_images if has_images else self._defer
                defer(lambda: self._encode_on_thread(message))
            case m.Encoded(request_id, outcome):
                if outcome and self._encoding.pop(request_id, None) is not None:  # not aborted
                    return self._forward(outcome)
            case m.Abort(request_id):
                if request_id in self._encoding:
                    del self._encoding[request_id]
                elif not self._to_admit.pop(request_id, None):
                    return [(m.SCHEDULER, message)]
            case m.ModelLoaded():
                self._defer(lambda: try_loading(message, self._encoders.load))
            case m.Staged(loaded):
                return [(m.SCHEDULER, loaded)]
            case m.Switch():
                self._encoders.drop_replaced(message)
                return [(m.SCHEDULER, message)]
            case m.Epoch() | m.Resume():
                return [(m.SCHEDULER, message)]
            case _:
                return super().handle(message, now)
        return []

    def flush(self, now: float) -> list[m.Outgoing]:
        more_follow = any(self._encoding.values())
        if not self._to_admit and more_follow == self._more_follow:
            return []
        admit = m.Admit(list(self._to_admit.values()), more_follow)
        self._to_admit = {}
        self._more_follow = more_follow
        return [(m.SCHEDULER, admit)]

    def _encode_on_thread(self, request: m.TokenizerInput) -> m.Encoded:
        aborted = request.id not in self._encoding
        return m.Encoded(request.id, None if aborted else _encode_or_fail(self._encoders, request))

    def _forward(self, outcome: Outcome) -> list[m.Outgoing]:
        if isinstance(outcome, m.TokenizedRequest):
            self._to_admit[outcome.id] = outcome
            return []
        return [(m.FRONTEND if isinstance(outcome, m.Answer) else m.SCHEDULER, outcome)]


def _encode_or_fail(encoders: Encoders, request: m.TokenizerInput) -> Outcome:
    """Return an outcome that can be sent, whatever bug the request meets."""
    try:
        codec.check(outcome := _encode(encoders.get(request.instance), request))
    except BaseException as error:
        return report_bug(request.id, error)
    return outcome


def _encode(encoder: Encoder, request: m.TokenizerInput) -> Outcome:
    try:
        if isinstance(request, m.Request):
            return encoder.encode(request)
        if isinstance(request, m.Tokenize):
            return encoder.tokenize(request)
        return encoder.detokenize(request)
    except RequestError as error:
        return m.RequestFailed.from_error(request.id, error)


def _has_images(request: m.TokenizerInput) -> bool:
    if isinstance(request, m.Tokenize):
        return isinstance(request.prompt, m.Chat) and bool(request.prompt.images)
    return isinstance(request, m.Request) and bool(request.images)


def _size(request: m.TokenizerInput) -> int:
    if isinstance(request, m.Request):
        return sum(map(_length, request.prompts)) + INLINE_SIZE * bool(request.schema)
    return _length(request.prompt if isinstance(request, m.Tokenize) else request.tokens)


def _length(prompt: m.Prompt) -> int:
    if not isinstance(prompt, m.Chat):
        return len(prompt)
    return len(prompt.turns + prompt.variables) + INLINE_SIZE * bool(prompt.tools)
