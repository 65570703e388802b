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
        self._first = Served(settings.names_of(settings.model), settings.model_aliases)
        self.served = {"": self._first}
        self.served |= {name: Served([name], alias=name) for name in settings.models}
        self.adapters = {alias: list(settings.of_model(alias).adapters) for alias in self.served}
        self._held: dict[str, dict[str, m.TokenizerInput]] = {}  # by alias, then by request id
        self._opening: dict[str, str] = {}  # aliases, by the id of the change that loads each
        self._ids = map("open-{}".format, itertools.count(1))

    def catalog(self, allowed: tuple[str, ...] | None = None) -> Catalog:
        """A key that may use the main model keeps it through a swap."""
        every = [
            each
            for alias, served in self.served.items()
            for each in served.with_adapters(self.adapters[alias])
        ]
        if allowed is None:
            return Catalog(every)
        if self._first.is_among(allowed):
            allowed = (*allowed, self.served[""].name.lower())
        return Catalog([each for each in every if each.is_among(allowed)])

    def submit(self, request: m.TokenizerInput) -> None:
        if not request.model or self.served[request.model].loaded:
            return self._send(m.TOKENIZER, request)
        self._held.setdefault(request.model, {})[request.id] = request
        self.open(request.model)

    def open(self, alias: str) -> None:
        if alias and alias not in self._opening.values():
            self._opening[change := next(self._ids)] = alias
            self._send(m.SCHEDULER, m.Admin(change, "open", {}, alias))

    def withdraw(self, request: m.TokenizerInput | m.Admin) -> bool:
        """Return whether a request was still held here, so that no other stage knows it."""
        return self._held.get(request.model, {}).pop(request.id, None) is not None

    def on_switch(self, switch: m.Switch) -> None:
        alias = switch.alias
        before = self.served[alias]
        names = before.names if alias else self._settings.names_of(switch.model)
        self.served[alias] = Served(names, before.globs, switch, alias=alias)
        self.adapters[alias] = [adapter.name for adapter in switch.adapters]
        self._send(m.TOKENIZER, switch)
        for request in self._held.pop(alias, {}).values():
            self._send(m.TOKENIZER, request)

    def on_stats(self, stats: m.Stats) -> None:
        for alias, each in stats.others.items():
            if each.serving != self.served[alias].running:
                self.served[alias] = replace(self.served[alias], running=each.serving)

    def end_opening(self, change_id: str) -> list[str]:
        """Return the ids of the requests that still wait for this change, if it loads a model."""
        alias = self._opening.pop(change_id, None)
        return list(self._held.get(alias, ())) if alias else []
