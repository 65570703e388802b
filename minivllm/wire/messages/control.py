"""The ring's messages that are about models and the server, and not about one request."""

from typing import Any

from msgspec import field

from minivllm.utils.histogram import Counted
from minivllm.wire.messages.adapters import Adapter
from minivllm.wire.messages.base import Message
from minivllm.wire.messages.manifest import Manifest, ModelInfo
from minivllm.wire.messages.ring import Request, TokenizerInput


class ModelLoaded(Message, tag="ModelLoaded"):
    """A new model, sent round the ring by the scheduler. Its return means that all have it."""

    manifest: Manifest
    max_model_len: int
    error: str | None = None  # why a stage could not load the model
    info: ModelInfo = field(default_factory=ModelInfo)  # the tokenizer fills it in
    alias: str = ""  # the model's name in the setting `models`; the main model has none


class Switch(Message, tag="Switch"):
    """Sent round the ring after `ModelLoaded`, or alone if only the model's adapters change.

    The frontend binds later requests to it, and passes it on when no open one needs what it ends.
    """

    model: str
    max_model_len: int
    info: ModelInfo = field(default_factory=ModelInfo)
    alias: str = ""
    adapters: list[Adapter] = []
    instance: int = 1
    weight_bytes: int = 0

    def bind(self, request: TokenizerInput) -> None:
        request.instance = self.instance
        if isinstance(request, Request) and request.adapter:
            digests = {each.name: each.digest for each in self.adapters}
            request.adapter_digest = digests.get(request.adapter, request.adapter)

    def covers(self, request: TokenizerInput) -> bool:
        """Whether a request that is bound to an earlier one needs nothing that this one lacks."""
        digest = request.adapter_digest if isinstance(request, Request) else ""
        digests = (each.digest for each in self.adapters)
        return request.instance == self.instance and (not digest or digest in digests)

    def ends(self, loaded: ModelLoaded) -> bool:
        return loaded.alias == self.alias and loaded.manifest.instance < self.instance


class Stats(Message, tag="Stats"):
    """The scheduler's latest figures, for the frontend."""

    serving: bool
    figures: dict[str, Any]
    histograms: dict[str, Counted] = {}
    restarts: list[tuple[int, int]] = []  # by worker, over all models
    queue_limited: bool = False  # whether the operator has set `queue_timeout_s`
    others: "dict[str, Stats]" = {}  # of the models besides the main one, by alias
    live_settings: dict[str, Any] = {}  # those that were changed, for a restarted scheduler


class Staged(Message, tag="Staged"):
    """A model that a thread of the tokenizer or of the detokenizer has finished loading."""

    loaded: ModelLoaded


class Admin(Message, tag="Admin"):
    """A live change, straight from the frontend. The answer comes round the ring when it ends."""

    id: str
    action: str
    fields: dict[str, Any]
    model: str = ""


class Unload(Message, tag="Unload"):
    instance: int


class Fatal(Message, tag="Fatal"):
    """A stage cannot go on, so the server stops."""

    reason: str


class Shutdown(Message, tag="Shutdown"):
    exit_code: int
