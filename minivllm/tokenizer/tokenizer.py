"""The tokenizer stage."""

from minivllm.errors import RequestError
from minivllm.tokenizer.encoder import Encoder
from minivllm.tokenizer.staging import stage_model
from minivllm.wire import messages as m
from minivllm.wire.loop import Defer, Stage

INLINE_SIZE = 1000  # characters or ids; below this, a thread would cost more than the work


class TokenizerStage(Stage):
    _encoder: Encoder  # the frontend sends no request before a Switch has passed
    _staged: Encoder  # the next model's

    def __init__(self, max_output_tokens: int | None, defer: Defer) -> None:
        self._max_output_tokens, self._defer = max_output_tokens, defer
        self._encoding: dict[str, bool] = {}  # on a thread: whether each is for the scheduler
        self._tasks: dict[str, m.TokenizedRequest] = {}
        self._promised_more = False
        self._barrier: m.Switch | None = None
        self._before_barrier: set[str] = set()  # the old model's requests that are on threads

    def handle(self, message: m.Message, now: float) -> list[m.Outgoing]:
        match message:
            case m.Request() | m.Tokenize() | m.Detokenize():
                encoder = self._encoder
                if _size(message) <= INLINE_SIZE:
                    return self._pass_on(_work(encoder, message))
                self._encoding[message.id] = isinstance(message, m.Request)
                self._defer(lambda: self._unless_aborted(encoder, message))
                return []
            case m.Encoded(request, outcome):
                if request not in self._encoding or outcome is None:  # it was aborted
                    return []
                del self._encoding[request]
                return self._pass_on(outcome)
            case m.Abort(request):
                if request in self._encoding:
                    del self._encoding[request]
                    return []
                return [] if self._tasks.pop(request, None) else [(m.SCHEDULER, message)]
            case m.ModelLoaded():
                stage_model(message, lambda: self._stage(message), self._defer)
                return []
            case m.Staged(loaded):
                return [(m.SCHEDULER, loaded)]
            case m.Switch():
                self._encoder, self._barrier = self._staged, message
                self._before_barrier = set(self._encoding)
                return []
        return super().handle(message, now)

    def flush(self, now: float) -> list[m.Outgoing]:
        more, out = any(self._encoding.values()), list[m.Outgoing]()
        if self._tasks or more != self._promised_more:
            out.append((m.SCHEDULER, m.Admit(list(self._tasks.values()), more)))
            self._tasks, self._promised_more = {}, more
        if self._barrier and self._before_barrier.isdisjoint(self._encoding):
            out.append((m.SCHEDULER, self._barrier))
            self._barrier = None
        return out

    def _stage(self, loaded: m.ModelLoaded) -> None:
        self._staged = Encoder(loaded, self._max_output_tokens)

    def _unless_aborted(self, encoder: Encoder, asked: m.Asked) -> m.Encoded:
        return m.Encoded(asked.id, _work(encoder, asked) if asked.id in self._encoding else None)

    def _pass_on(
        self, outcome: m.TokenizedRequest | m.Answer | m.RequestFailed
    ) -> list[m.Outgoing]:
        if isinstance(outcome, m.TokenizedRequest):
            self._tasks[outcome.id] = outcome
            return []
        return [(m.FRONTEND if isinstance(outcome, m.Answer) else m.SCHEDULER, outcome)]


def _work(encoder: Encoder, asked: m.Asked) -> m.TokenizedRequest | m.Answer | m.RequestFailed:
    try:
        if isinstance(asked, m.Request):
            return encoder.task(asked)
        return (
            encoder.tokenize(asked) if isinstance(asked, m.Tokenize) else encoder.detokenize(asked)
        )
    except RequestError as error:
        return m.RequestFailed.because(asked.id, error)


def _size(asked: m.Asked) -> int:
    if isinstance(asked, m.Request):
        return sum(map(_length, asked.prompts)) + (len(asked.schema.text) if asked.schema else 0)
    return _length(asked.prompt if isinstance(asked, m.Tokenize) else asked.tokens)


def _length(prompt: m.Prompt) -> int:
    if not isinstance(prompt, m.Chat):
        return len(prompt)
    return len(prompt.turns + prompt.variables) + sum(len(tool.definition) for tool in prompt.tools)
