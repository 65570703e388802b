"""Choose messages by request, edge and type."""

import difflib
import re
from dataclasses import dataclass, field

from minivllm.errors import SettingsError
from minivllm.tap.tapped import Tapped
from minivllm.wire import codec
from minivllm.wire import messages as m

PROCESS = re.compile("|".join([*m.STAGES, r"worker(-\d+(\.\d+)?)?", r"preparer.*", ""]))


@dataclass
class Selection:
    """An empty list lets everything through."""

    requests: list[str] = field(default_factory=list)  # ids, or their beginnings
    prompts: list[str] = field(default_factory=list)  # text that adds a request to those
    edges: list[tuple[str, str]] = field(default_factory=list)  # "" is any process
    types: list[str] = field(default_factory=list)

    def admits(self, tapped: Tapped) -> bool:
        if self.prompts and tapped.type == "Request":
            self._look_at(tapped)
        if self.types and tapped.type not in self.types:
            return False
        if self.edges and not any(_on_edge(tapped, *edge) for edge in self.edges):
            return False
        return not self._by_request or any(name.encode() in tapped.frame for name in self.requests)

    def follows(self, name: str) -> bool:
        """`name` is a request's id, or a job's."""
        return not self._by_request or name.startswith(tuple(self.requests))

    @property
    def _by_request(self) -> bool:
        return bool(self.requests or self.prompts)

    def _look_at(self, tapped: Tapped) -> None:
        request = tapped.message
        assert isinstance(request, m.Request)
        for prompt in request.prompts:
            text = prompt.text() if isinstance(prompt, m.Chat) else str(prompt)
            if any(wanted.casefold() in text.casefold() for wanted in self.prompts):
                self.requests.append(request.id)
                return


def _on_edge(tapped: Tapped, sender: str, receiver: str) -> bool:
    return _is(tapped.sender, sender) and _is(tapped.receiver, receiver)


def _is(process: str, name: str) -> bool:
    return not name or process == name or process.startswith((f"{name}-", f"{name}."))


def read_request(text: str) -> str:
    name = "req-" + text.strip().lower().removeprefix("req-").partition("/")[0]
    if not re.fullmatch("req-[0-9a-f]+", name):
        raise SettingsError(f"--request takes an id like req-5f3c, or its beginning, not {text!r}")
    return name


def read_edges(text: str) -> list[tuple[str, str]]:
    """One name alone means both of its directions."""
    names = [name.strip().strip("*") for name in re.split(":|->|>", text.lower())]
    if len(names) > 2 or not all(map(PROCESS.fullmatch, names)):
        known = ", ".join([*m.STAGES, "worker", "worker-0"])
        raise SettingsError(f"--edge takes FROM:TO or one process, of {known}; not {text!r}")
    return [(names[0], names[1])] if len(names) == 2 else [(names[0], ""), ("", names[0])]


def read_type(text: str) -> str:
    names = {name.lower(): name for name in codec.WIRE_NAMES.values()}
    if (wanted := text.strip().lower()) not in names:
        close = difflib.get_close_matches(wanted, names, n=1)
        hint = f"; did you mean {names[close[0]]}?" if close else ""
        raise SettingsError(f"no message has the type {text!r}{hint}")
    return names[wanted]
