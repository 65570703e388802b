"""Probe which conversations a template refuses or drops, and choose the rewrites that it needs."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from minivllm.errors import RequestError
from minivllm.tokenizer.chat import rewrites as r
from minivllm.tokenizer.chat.conventions import calls_as_text
from minivllm.tokenizer.chat.rewrites import Rewrite, Turns
from minivllm.tokenizer.chat.template import Json
from minivllm.wire.messages import CallFormat

Render = Callable[[Turns], str]

# The order in which they apply. `calls_as_text` takes the format of calls too.
ORDER: list[Callable[..., Turns]] = [
    *(r.join_first_systems, r.later_systems_as_user, r.systems_as_user),
    *(r.arguments_as_objects, calls_as_text, r.one_call_a_turn, r.text_before_calls),
    *(r.results_as_user, r.stray_results_as_user, r.assistant_after_calls),
    *(r.join_users, r.join_assistants, r.user_between_assistants, r.user_first),
    *(r.short_ids, r.arguments_as_text, r.null_beside_calls, r.empty_reasoning),
]
AS_TEXT: set[object] = {calls_as_text, r.results_as_user}
# What any chat template takes: turns of text, by a user and an assistant in turn.
PLAIN = AS_TEXT | {r.systems_as_user, r.join_users, r.join_assistants, r.user_first}

# Conversations, each with the rewrites to try if it fails. A letter is a turn: System, User,
# Assistant or Result. `c` is a call, and `C` one with text; `2` makes two calls, `l` gives a call a
# long id, and `x` gives it arguments that are not JSON.
PROBES: dict[str, list[set[object]]] = {
    "UAU": [{r.empty_reasoning}],
    "UUAU": [{r.join_users}],
    "UAAU": [{r.join_assistants}],
    "SU": [{r.systems_as_user}],
    "SUAU": [{r.systems_as_user}],
    "SSU": [{r.join_first_systems}],
    "SUASUSAU": [{r.later_systems_as_user}],
    "UASU": [{r.later_systems_as_user}],
    "SAU": [{r.user_first}],
    "AU": [{r.user_first}],
    "S": [{r.user_first}],
    "UcR": [
        {r.arguments_as_text},
        {r.null_beside_calls},
        {r.arguments_as_text, r.null_beside_calls},
        {calls_as_text},
        {r.results_as_user},
        AS_TEXT,
    ],
    "UlRAU": [{r.short_ids}, AS_TEXT],
    "U2RRAU": [{r.one_call_a_turn}, AS_TEXT],
    "UcRU": [{r.assistant_after_calls}, AS_TEXT],
    "UCRAU": [{r.text_before_calls}, {r.text_before_calls, r.user_between_assistants}, AS_TEXT],
    "UcRCRcRAUcR": [AS_TEXT],
    "SUcR": [{r.systems_as_user}],
    "UcRSAU": [{r.later_systems_as_user}],
    "UxRAU": [{r.arguments_as_objects}],
    "URAU": [{r.stray_results_as_user}],
}
_ROLES = {"S": "system", "U": "user", "A": "assistant", "R": "tool"}
_MARK = re.compile(r"zq\d+z")
PROBE_TOOLS = ("zqfa", "zqfb")


@dataclass(frozen=True)
class Shape:
    """The rewrites that one template needs."""

    rewrites: frozenset[object] = frozenset()

    def apply(self, turns: Turns, calls: CallFormat) -> Turns:
        turns = r.with_ids(turns)
        for rewrite in filter(self.rewrites.__contains__, ORDER):
            turns = rewrite(turns, calls) if rewrite is calls_as_text else rewrite(turns)
        return turns

    def with_more(self, rewrites: Collection[object]) -> "Shape":
        return Shape(self.rewrites.union(rewrites))

    def without(self, rewrite: Rewrite) -> "Shape":
        return Shape(self.rewrites - {rewrite})

    def names(self) -> list[str]:
        return [rewrite.__name__ for rewrite in ORDER if rewrite in self.rewrites]


def probe_shape(render: Render, calls: CallFormat, shape: Shape) -> Shape:
    """Add to `shape` what the template needs, so that what it takes as it is stays as it is."""
    for letters, remedies in PROBES.items():
        turns = conversation(letters)
        tried = (shape, *map(shape.with_more, remedies))
        shape = next((each for each in tried if _keeps(render, turns, each, calls)), shape)
    if r.user_between_assistants in shape.rewrites:  # which would undo `text_before_calls`
        return shape.without(r.join_assistants)
    return shape


def probe_call(name: str, arguments: object, call_id: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def conversation(letters: str) -> Turns:
    """Return the turns that `PROBES` spells so. Each text is a mark with a number."""
    turns: Turns = []
    for at, letter in enumerate(letters):
        marks = [f"zq{at}{part}z" for part in range(3)]
        if letter in _ROLES:
            turns.append({"role": _ROLES[letter], "content": marks[0]})
            continue
        ids = [f"call_{at:024}" if letter == "l" else f"id{at:06}{n}" for n in range(2)]
        arguments = [marks[1] if letter == "x" else {"zqka": marks[1]}, {"zqka": marks[2]}]
        made = list(map(probe_call, PROBE_TOOLS, arguments, ids))[: 1 + (letter == "2")]
        turns.append(
            {"role": "assistant", "content": marks[0] * (letter == "C"), "tool_calls": made}
        )
    return turns


def _keeps(render: Render, turns: Turns, shape: Shape, calls: CallFormat) -> bool:
    """Whether every mark reaches the prompt, in order but for those of a turn with calls."""
    try:
        prompt = render(shape.apply(turns, calls))
    except RequestError:
        return False
    places = [prompt.find(turn["content"]) for turn in turns if "tool_calls" not in turn]
    whole = set(_MARK.findall(str(turns))) <= set(_MARK.findall(prompt))
    in_python = "{'zqka': 'zq" in prompt  # the template expects arguments as JSON text
    return whole and places == sorted(places) and not in_python
