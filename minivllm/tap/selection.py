"""Choose messages by request, edge and type."""

import difflib
import re
from dataclasses import dataclass, field

from minivllm.errors import SettingsError
from minivllm.tap.listener import Tapped
from minivllm.wire import codec
from minivllm.wire import messages as m

PROCESS = re.compile("|".join([*m.STAGES, r"worker(-\d+(\.\d+)?)?", r"preparer.*", ""]))


@dataclass
class Selection:
    """The tap's filters. One whose list is empty lets everything through."""

    requests: list[str] = field(default_factory=list)  # ids, or their beginnings
    prompts: list[str] = field(default_factory=list)  # text that adds a request to `requests`
    edges: list[tuple[str, str]] = field(default_factory=list)  # "" is any process
    types: list[str] = field(default_factory=list)

    def admits(self, tapped: Tapped) -> bool:
        if self.prompts and tapped.type == "Request" and isinstance(tapped.message, m.Request):
            self._match_prompts(tapped.message)
        if self.types and tapped.type not in self.types:
            return False
        on_edge = (_names(a, tapped.sender) and _names(b, tapped.receiver) for a, b in self.edges)
        if self.edges and not any(on_edge):
            return False
        return not self._by_request or any(name.encode() in tapped.frame for name in self.requests)

    def follows(self, id: str) -> bool:
        """Whether the request or the sequence with this id is selected."""
        return not self._by_request or id.startswith(tuple(self.requests))

    @property
    def _by_request(self) -> bool:
        return bool(self.requests or self.prompts)

    def _match_prompts(self, request: m.Request) -> None:
        for prompt in request.prompts:
            text = prompt.text() if isinstance(prompt, m.Chat) else str(prompt)
            if any(wanted.casefold() in text.casefold() for wanted in self.prompts):
                self.requests.append(request.id)
                return


def _names(name: str, process: str) -> bool:
    return not name or process == name or process.startswith((f"{name}-", f"{name}."))


def parse_request_id(text: str) -> str:
    name = "req-" + text.strip().lower().removeprefix("req-").partition("/")[0]
    if not re.fullmatch("req-[0-9a-f]+", name):
        raise SettingsError(f"--request takes an id like req-5f3c, or its beginning, not {text!r}")
    return name


def parse_edges(text: str) -> list[tuple[str, str]]:
    """Parse `--edge`. One process alone means the edges to it and from it."""
    names = [name.strip().strip("*") for name in re.split(":|->|>", text.lower())]
    if len(names) > 2 or not all(map(PROCESS.fullmatch, names)):
        known = ", ".join([*m.STAGES, "worker", "worker-0"])
        raise SettingsError(f"--edge takes FROM:TO or one process, of {known}; not {text!r}")
    return [(names[0], names[1])] if len(names) == 2 else [(names[0], ""), ("", names[0])]


def parse_type(text: str) -> str:
    names = {name.lower(): name for name in codec.WIRE_NAMES.values()}
    if (wanted := text.strip().lower()) not in names:
        close = difflib.get_close_matches(wanted, names, n=1)
        hint = f"; did you mean {names[close[0]]}?" if close else ""
        raise SettingsError(f"no message has the type {text!r}{hint}")
    return names[wanted]
