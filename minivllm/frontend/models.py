"""The models that requests may name. A request is bound to its model as that is on its arrival."""

import itertools
from collections.abc import Callable
from dataclasses import replace

from minivllm.api.served import Catalog, Served
from minivllm.settings import Settings
from minivllm.wire import messages as m


class Models:
    """The other stages keep a model once they have it. After that only its workers come and go."""

    def __init__(self, settings: Settings, send: Callable[[str, m.Message], None]) -> None:
        self._settings = settings
        self._send = send
        self._first = Served(settings.names_of(settings.model), settings.model_aliases)
        self.served = {"": self._first}
        self.served |= {name: Served([name], alias=name) for name in settings.models}
        self.adapters = {alias: list(settings.of_model(alias).adapters) for alias in self.served}
        self._loaded: dict[int, m.ModelLoaded] = {}  # by instance
        self._bound: dict[str, tuple[m.TokenizerInput, m.Switch | None]] = {}  # by request id
        self._switches: dict[str, set[str]] = {}  # by alias, the requests that a Switch waits for
        self._held: dict[str, dict[str, m.TokenizerInput]] = {}  # by alias, until its first load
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

    def bind(self, request: m.TokenizerInput) -> None:
        if switch := self.served[request.model].loaded:
            switch.bind(request)
        self._bound[request.id] = (request, switch)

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

    def release(self, request: m.TokenizerInput | m.Admin) -> None:
        """Note that a request needs its model no more."""
        if self._bound.pop(request.id, None) and request.model in self._switches:
            self._switches[request.model].discard(request.id)
            self._pass_switch_on(request.model)

    def on_loaded(self, loaded: m.ModelLoaded) -> None:
        self._loaded[loaded.manifest.instance] = loaded
        self._send(m.TOKENIZER, loaded)

    def on_switch(self, switch: m.Switch) -> None:
        alias = switch.alias
        before = self.served[alias]
        names = before.names if alias else self._settings.names_of(switch.model)
        self.served[alias] = Served(names, before.globs, switch, alias=alias)
        self.adapters[alias] = [adapter.name for adapter in switch.adapters]
        for request, bound in list(self._bound.values()):
            if request.model == alias and not bound:
                self.bind(request)
        for request in self._held.pop(alias, {}).values():
            self._send(m.TOKENIZER, request)
        requests = (request for request, _ in self._bound.values() if request.model == alias)
        self._switches[alias] = {each.id for each in requests if not switch.covers(each)}
        self._pass_switch_on(alias)

    def on_stats(self, stats: m.Stats) -> None:
        for alias, each in stats.others.items():
            if each.serving != self.served[alias].running:
                self.served[alias] = replace(self.served[alias], running=each.serving)

    def end_opening(self, change_id: str) -> list[str]:
        """Return the ids of the requests that still wait for this change, if it loads a model."""
        alias = self._opening.pop(change_id, None)
        return list(self._held.get(alias, ())) if alias else []

    def begin_epoch(self) -> tuple[list[m.ModelLoaded], list[m.Switch]]:
        """Forget what will be sent again, and return what a new stage must know."""
        self._held.clear()
        self._opening.clear()
        self._switches.clear()
        latest = [each.loaded for each in self.served.values() if each.loaded]
        earlier = {
            id(each): each for _, each in self._bound.values() if each and each not in latest
        }
        return list(self._loaded.values()), [*earlier.values(), *latest]

    def _pass_switch_on(self, alias: str) -> None:
        """Once no request needs what a `Switch` has replaced, the other stages may drop that."""
        if not self._switches[alias] and (switch := self.served[alias].loaded):
            del self._switches[alias]
            self._loaded = {n: each for n, each in self._loaded.items() if not switch.ends(each)}
            self._send(m.TOKENIZER, switch)
