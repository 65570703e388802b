"""The detokenizer stage. It alone decides how a reply ends and what it used."""

from minivllm.tokenizer.choice import ChoiceWriter
from minivllm.tokenizer.staging import stage_model
from minivllm.tokenizer.token_bytes import TokenBytes
from minivllm.wire import messages as m
from minivllm.wire.loop import Defer, Stage


class DetokenizerStage(Stage):
    def __init__(self, defer: Defer) -> None:
        self._defer = defer
        self._token_bytes: dict[int, TokenBytes] = {}  # by model instance
        self._writers: dict[str, ChoiceWriter] = {}

    def handle(self, message: m.Message, now: float) -> list[m.Outgoing]:
        match message:
            case m.Outputs():
                started = {each.request.id: len(each.request.prompt) for each in message.started}
                deltas = self._detokenize(message)
                news: list[m.Message] = [m.Deltas(started, deltas)] if started or deltas else []
                return [(m.FRONTEND, each) for each in (*news, *message.failed)]
            case m.ModelLoaded(manifest):
                stage_model(message, lambda: self._load(manifest), self._defer)
                return []
            case m.Staged(loaded):
                return [(m.FRONTEND, loaded)]
            case m.Unload(instance):
                self._token_bytes.pop(instance, None)
                return []
            case m.RequestFailed() | m.Stats() | m.Switch() | m.Answer():
                return [(m.FRONTEND, message)]
        return super().handle(message, now)

    def _load(self, manifest: m.Manifest) -> None:
        self._token_bytes[manifest.instance] = TokenBytes(manifest.tokenizer_file)

    def _detokenize(self, outputs: m.Outputs) -> list[m.OutputDelta]:
        deltas, writers = list[m.OutputDelta](), self._writers
        for started in outputs.started:
            writers[started.request.id] = ChoiceWriter(
                started, self._token_bytes[started.request.instance]
            )
            deltas += writers[started.request.id].begin()
        for job, logprobs in outputs.logprobs.items():
            deltas += writers[job].add_logprobs(logprobs)
        for job, tokens in outputs.tokens.items():
            for token in tokens:
                if not writers[job].ended:  # tokens still come while an abort travels
                    deltas.append(writers[job].push(token))
        deltas += [writers[job].end_without_tokens(vector) for job, vector in outputs.read.items()]
        for job in outputs.released:
            writers.pop(job, None)
        return deltas
