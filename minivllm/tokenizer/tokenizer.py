"""The tokenizer stage."""

from minivllm.errors import RequestError
from minivllm.tokenizer.encoder import Encoder
from minivllm.wire import messages as m
from minivllm.wire.loop import Defer, Stage

INLINE_CHARACTERS = 1000  # below this, a thread would cost more than the encoding


class TokenizerStage(Stage):
    _encoder: Encoder  # the frontend sends no request before ModelLoaded has passed

    def __init__(self, max_output_tokens: int | None, defer: Defer) -> None:
        self._max_output_tokens, self._defer = max_output_tokens, defer
        self._encoding: dict[str, tuple[m.Request, Encoder]] = {}
        self._jobs: dict[str, m.Job] = {}
        self._promised_more = False

    def handle(self, message: m.Message, now: float) -> list[m.Outgoing]:
        match message:
            case m.Request() | m.Encoded():
                try:
                    self._advance(message)
                except RequestError as error:
                    return [
                        (m.SCHEDULER, m.Refused(message.id, str(error), error.code, error.param))
                    ]
                return []
            case m.Abort(request):
                held = self._encoding.pop(request, None) or self._jobs.pop(request, None)
                return [] if held else [(m.SCHEDULER, message)]
            case m.ModelLoaded():
                self._encoder = Encoder(message, self._max_output_tokens)
                return [(m.SCHEDULER, message)]
        return super().handle(message, now)

    def flush(self, now: float) -> list[m.Outgoing]:
        more = bool(self._encoding)
        if not self._jobs and more == self._promised_more:
            return []
        admit = m.Admit(list(self._jobs.values()), more)
        self._jobs, self._promised_more = {}, more
        return [(m.SCHEDULER, admit)]

    def _advance(self, message: m.Request | m.Encoded) -> None:
        if isinstance(message, m.Encoded):
            if message.id in self._encoding:  # else it was aborted
                request, encoder = self._encoding.pop(message.id)
                self._jobs[request.id] = encoder.job(request, message.tokens)
            return
        encoder, prompt = self._encoder, message.prompt
        if isinstance(prompt, str) and len(prompt) > INLINE_CHARACTERS:
            encoder.check_length(prompt)
            self._encoding[message.id] = (message, encoder)
            self._defer(lambda: m.Encoded(message.id, encoder.encode(prompt)))
        else:
            tokens = encoder.encode(prompt) if isinstance(prompt, str) else prompt
            self._jobs[message.id] = encoder.job(message, tokens)
