"""The models that requests may name, and the requests that wait for a model's first load."""

import itertools
from collections.abc import Callable
from dataclasses import replace

from minivllm.api.served import Catalog, Served
from minivllm.settings import Settings
from minivllm.wire import messages as m


class Models:
    """The tokenizer keeps a model once it has it. After that only its workers come and go."""

    def __init__(self, settings: Settings, send: Callable[[str, m.Message], None]) -> None:
        self._settings = settings
        self._send = send
        self.served = {"": Served(settings.names_of(settings.model), settings.model_aliases)}
        self.served |= {name: Served([name], alias=name) for name in settings.models}
        self._held: dict[str, dict[str, m.TokenizerInput]] = {}  # by alias, then by request id
        self._opening: dict[str, str] = {}  # aliases, by the id of the change that loads each
        self._ids = map("open-{}".format, itertools.count(1))

    def catalog(self, allowed: tuple[str, ...] | None = None) -> Catalog:
        every = list(self.served.values())
        return Catalog([each for each in every if allowed is None or each.is_among(allowed)])

    def submit(self, request: m.TokenizerInput) -> None:
        if not request.model or self.served[request.model].loaded:
            return self._send(m.TOKENIZER, request)
        if request.model not in self._opening.values():
            self._opening[change := next(self._ids)] = request.model
            self._send(m.SCHEDULER, m.Admin(change, "open", {}, request.model))
        self._held.setdefault(request.model, {})[request.id] = request

    def withdraw(self, request: m.TokenizerInput | m.Admin) -> bool:
        """Return whether a request was still held here, so that no other stage knows it."""
        return self._held.get(request.model, {}).pop(request.id, None) is not None

    def on_switch(self, switch: m.Switch) -> None:
        before = self.served[switch.alias]
        names = before.names if switch.alias else self._settings.names_of(switch.model)
        self.served[switch.alias] = Served(names, before.aliases, switch, alias=switch.alias)
        self._send(m.TOKENIZER, switch)
        for request in self._held.pop(switch.alias, {}).values():
            self._send(m.TOKENIZER, request)

    def on_stats(self, stats: m.Stats) -> None:
        for alias, each in stats.others.items():
            if each.serving != self.served[alias].running:
                self.served[alias] = replace(self.served[alias], running=each.serving)

    def end_opening(self, change_id: str) -> list[str]:
        """Return the ids of the requests that still wait for this change, if it is a first load."""
        alias = self._opening.pop(change_id, None)
        return list(self._held.get(alias, ())) if alias else []
