"""The detokenizer stage. It alone decides how a reply ends and what it used."""

from minivllm.tokenizer.spelling import Spelling
from minivllm.tokenizer.text_stream import TextStream
from minivllm.wire import messages as m
from minivllm.wire.loop import Stage

NO_MEMORY = "the GPU ran out of memory, even with this request alone"


class DetokenizerStage(Stage):
    def __init__(self) -> None:
        self._spellings: dict[int, Spelling] = {}  # by model instance
        self._streams: dict[str, TextStream] = {}

    def handle(self, message: m.Message, now: float) -> list[m.Outgoing]:
        match message:
            case m.Outputs():
                deltas = self._detokenize(message)
                news: list[m.Message] = [deltas] if deltas.started or deltas.pieces else []
                news += [
                    m.Refused(name, NO_MEMORY, "out_of_memory", None, 503)
                    for name in message.failed
                ]
                return [(m.FRONTEND, each) for each in news]
            case m.ModelLoaded(manifest):
                self._spellings[manifest.instance] = Spelling(manifest.tokenizer_file)
                return [(m.FRONTEND, message)]
            case m.Refused() | m.Stats():
                return [(m.FRONTEND, message)]
        return super().handle(message, now)

    def _detokenize(self, outputs: m.Outputs) -> m.Deltas:
        deltas = m.Deltas([started.job.id for started in outputs.started], [], {})
        for started in outputs.started:
            self._streams[started.job.id] = TextStream(
                started, self._spellings[started.job.instance]
            )
        for request, tokens in outputs.tokens.items():
            stream = self._streams[request]
            for token in tokens:
                if stream.ending:  # tokens still come while the abort after a stop string travels
                    break
                deltas.pieces.append((request, token, stream.push(token)))
                if stream.ending:
                    deltas.endings[request] = stream.ending
        for request in outputs.released:
            self._streams.pop(request, None)
        return deltas
