"""What both stages do so that a fault fails one request or one model load, not the server."""

from collections.abc import Callable

from msgspec.structs import replace

from minivllm.errors import internal_error
from minivllm.utils.logs import log
from minivllm.wire.messages import ModelLoaded, RequestFailed, Staged


def report_bug(request_id: str, error: BaseException) -> RequestFailed:
    """Log the traceback and return a 500. Catch BaseException: a Rust panic is no Exception."""
    if isinstance(error, KeyboardInterrupt | SystemExit):
        raise error
    log.error("unexpected error", request_id=request_id, exc_info=error)
    return RequestFailed.from_error(request_id, internal_error())


def try_loading(loaded: ModelLoaded, load: Callable[[ModelLoaded], None]) -> Staged:
    """Load a model's tokenizer. Run this off the loop, so that the old model's streams go on."""
    try:
        if not loaded.error:
            load(loaded)
    except Exception as error:  # tokenizers raises nothing more specific
        return Staged(replace(loaded, error=f"cannot load the tokenizer: {error}"))
    return Staged(loaded)
