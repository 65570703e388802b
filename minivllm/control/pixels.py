"""Bound the pixels that the scheduler holds. It keeps a request's to its end, for a new worker."""

from collections.abc import Iterable

from minivllm.control.deployment import Deployment
from minivllm.errors import RequestError
from minivllm.wire.messages import Pixels

MAX_BYTES = 1 << 30


def too_many_pixels(new: list[Pixels], models: Iterable[Deployment]) -> RequestError | None:
    requests = (each for model in models for each in model.tracker.open.values())
    held = [pixels for each in requests for pixels in next(iter(each.values())).pixels]
    if sum(len(each.rgb) for each in held + new) <= MAX_BYTES:
        return None
    message = f"the server is overloaded: open requests hold {MAX_BYTES} bytes of images; try again"
    return RequestError(message, "overloaded", status=503)
