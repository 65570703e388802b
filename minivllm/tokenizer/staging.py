"""Load a model's tokenizer off a stage's loop, so that the streams of the old model go on."""

from collections.abc import Callable

from msgspec.structs import replace

from minivllm.wire.loop import Defer
from minivllm.wire.messages import ModelLoaded, Staged


def stage_model(loaded: ModelLoaded, load: Callable[[], None], defer: Defer) -> None:
    def job() -> Staged:
        try:
            if not loaded.error:
                load()
        except Exception as error:  # tokenizers raises nothing narrower
            return Staged(replace(loaded, error=f"cannot load the tokenizer: {error}"))
        return Staged(loaded)

    defer(job)
