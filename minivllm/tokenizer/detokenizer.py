"""The detokenizer stage. It alone decides how a reply ends and what it used."""

from minivllm.tokenizer.choice import ChoiceWriter
from minivllm.tokenizer.spelling import Spelling
from minivllm.tokenizer.staging import stage_model
from minivllm.wire import messages as m
from minivllm.wire.loop import Defer, Stage
from minivllm.wire.parts import Manifest, Message, Piece


class DetokenizerStage(Stage):
    def __init__(self, defer: Defer) -> None:
        self._defer = defer
        self._spellings: dict[int, Spelling] = {}  # by model instance
        self._writers: dict[str, ChoiceWriter] = {}

    def handle(self, message: Message, now: float) -> list[m.Outgoing]:
        match message:
            case m.Outputs():
                started = {each.job.id: len(each.job.prompt) for each in message.started}
                pieces = self._detokenize(message)
                news: list[Message] = [m.Deltas(started, pieces)] if started or pieces else []
                return [(m.FRONTEND, each) for each in (*news, *message.failed)]
            case m.ModelLoaded(manifest):
                stage_model(message, lambda: self._load(manifest), self._defer)
                return []
            case m.Staged(loaded):
                return [(m.FRONTEND, loaded)]
            case m.Unload(instance):
                self._spellings.pop(instance, None)
                return []
            case m.Refused() | m.Stats() | m.Switch() | m.Answer():
                return [(m.FRONTEND, message)]
        return super().handle(message, now)

    def _load(self, manifest: Manifest) -> None:
        self._spellings[manifest.instance] = Spelling(manifest.tokenizer_file)

    def _detokenize(self, outputs: m.Outputs) -> list[Piece]:
        pieces, writers = list[Piece](), self._writers
        for started in outputs.started:
            writers[started.job.id] = ChoiceWriter(started, self._spellings[started.job.instance])
            pieces += writers[started.job.id].begin()
        for job, scores in outputs.scores.items():
            pieces += writers[job].add_scores(scores)
        for job, tokens in outputs.tokens.items():
            for token in tokens:
                if not writers[job].ended:  # tokens still come while an abort travels
                    pieces.append(writers[job].push(token))
        pieces += [writers[job].end_without_tokens(vector) for job, vector in outputs.read.items()]
        for job in outputs.released:
            writers.pop(job, None)
        return pieces
