"""The tokenizer stage's encoders, by model instance."""

import threading
from collections.abc import Mapping

from minivllm.settings import EngineSettings
from minivllm.tokenizer.chat.model import read_template
from minivllm.tokenizer.encoder import Encoder
from minivllm.wire import messages as m


class Encoders:
    """A restarted stage only hears of its models, and builds each encoder when it is needed."""

    def __init__(self, settings: Mapping[str, EngineSettings]) -> None:
        """`settings` has each model's, by alias."""
        self._settings = settings
        paths = {alias: each.chat_template for alias, each in settings.items()}
        self._templates = {alias: read_template(path) for alias, path in paths.items() if path}
        self.models: dict[int, m.ModelLoaded] = {}
        self.built: dict[int, Encoder] = {}
        self._lock = threading.Lock()

    def load(self, loaded: m.ModelLoaded) -> None:
        own, template = self._settings[loaded.alias], self._templates.get(loaded.alias)
        encoder = Encoder(loaded, own.max_output_tokens, template, own.allowed_media_domains)
        self.models[loaded.manifest.instance] = loaded
        self.built[loaded.manifest.instance] = encoder
        loaded.info = encoder.info

    def get(self, instance: int) -> Encoder:
        """This is slow unless the encoder is in `built`."""
        if instance not in self.built:
            with self._lock:
                if instance not in self.built:
                    self.load(self.models[instance])
        return self.built[instance]

    def drop_replaced(self, switch: m.Switch) -> None:
        for instance, loaded in list(self.models.items()):
            if switch.ends(loaded):
                del self.models[instance]
                self.built.pop(instance, None)
