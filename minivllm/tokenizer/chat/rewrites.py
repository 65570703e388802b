"""Rewrites that fit a conversation to a strict template, and lose none of its text.

None moves text towards the front, and each gives the same turns when more follow, so that an
agent's next prompt begins as its last one did.
"""

import base64
import hashlib
import itertools
import json
import re
from collections.abc import Callable

from minivllm.tokenizer.chat.template import Json

Turns = list[Json]
Rewrite = Callable[[Turns], Turns]

RESULT = "The function {name} returned:\n{content}"  # a small model would imitate a tag
FILLERS = {"user": "Go on.", "assistant": "OK."}  # where a template demands a turn


def joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def with_ids(turns: Turns) -> Turns:
    """Give each call an id, and each result its call's id and name. Ollama's API has no ids."""
    filled = []
    waiting: list[Json] = []
    for at, turn in enumerate(turns):
        if calls := turn.get("tool_calls"):
            waiting = [
                c if c.get("id") else c | {"id": _short(f"{at} {n}")} for n, c in enumerate(calls)
            ]
            turn = turn | {"tool_calls": list(waiting)}
        elif turn["role"] == "tool" and (call := _call_of(turn, waiting)):
            waiting.remove(call)
            turn = turn | {"tool_call_id": call["id"]}
            turn.setdefault("name", call["function"]["name"])
        filled.append(turn)
    return filled


def join_first_systems(turns: Turns) -> Turns:
    count = _first_systems(turns)
    return _merged(turns[:count], "system") + turns[count:]


def later_systems_as_user(turns: Turns) -> Turns:
    count = _first_systems(turns)
    return turns[:count] + systems_as_user(turns[count:])


def systems_as_user(turns: Turns) -> Turns:
    """A system message joins a user's turn beside it, or else becomes one."""
    written: Turns = []
    for previous, turn in itertools.pairwise([{"role": ""}, *turns]):
        if {previous["role"], turn["role"]} in ({"system"}, {"system", "user"}):
            turn = turn | {"content": joined(written.pop()["content"], turn["content"])}
        written.append(turn | {"role": "user"} if turn["role"] == "system" else turn)
    return written


def one_call_a_turn(turns: Turns) -> Turns:
    written = []
    moved: set[int] = set()
    for at, turn in enumerate(turns):
        if len(calls := turn.get("tool_calls", ())) > 1:
            following = range(at + 1, len(turns))
            results = list(itertools.takewhile(lambda n: turns[n]["role"] == "tool", following))
            for call in calls:
                own = [n for n in results if turns[n].get("tool_call_id") == call["id"]]
                written += [
                    turn | {"tool_calls": [call]},
                    *(turns[n] for n in own if n not in moved),
                ]
                moved.update(own)
                turn = {"role": "assistant", "content": ""}
        elif at not in moved:
            written.append(turn)
    return written


def text_before_calls(turns: Turns) -> Turns:
    written = []
    for turn in turns:
        if turn.get("tool_calls") and turn["content"].strip():
            written.append({"role": "assistant", "content": turn["content"]})
            turn = turn | {"content": ""}
        written.append(turn)
    return written


def results_as_user(turns: Turns) -> Turns:
    written: Turns = []
    for is_result, run in itertools.groupby(turns, lambda turn: turn["role"] == "tool"):
        listed = list(run)
        written += [_as_user(listed)] if is_result else listed
    return written


def stray_results_as_user(turns: Turns) -> Turns:
    written: Turns = []
    for turn in turns:
        expected = written and (written[-1]["role"] == "tool" or written[-1].get("tool_calls"))
        written.append(_as_user([turn]) if turn["role"] == "tool" and not expected else turn)
    return written


def join_users(turns: Turns) -> Turns:
    return _merged(turns, "user")


def join_assistants(turns: Turns) -> Turns:
    return _merged(turns, "assistant")


def user_first(turns: Turns) -> Turns:
    count = _first_systems(turns)
    if turns[count:] and turns[count]["role"] == "user":
        return turns
    return [*turns[:count], {"role": "user", "content": FILLERS["user"]}, *turns[count:]]


def user_between_assistants(turns: Turns) -> Turns:
    return _parted(turns, "assistant", "user", "assistant")


def assistant_after_calls(turns: Turns) -> Turns:
    return _parted(turns, "tool", "assistant", "user")


def short_ids(turns: Turns) -> Turns:
    """Mistral's templates demand nine letters or digits."""
    turns = _with_calls(turns, lambda call: call | {"id": _short(call["id"])})
    key = "tool_call_id"
    return [turn | {key: _short(turn[key])} if key in turn else turn for turn in turns]


def arguments_as_objects(turns: Turns) -> Turns:
    """Arguments that are no JSON object, as after a cut reply, become the value of one."""
    return _with_arguments(
        turns, lambda given: given if isinstance(given, dict) else {"text": given}
    )


def arguments_as_text(turns: Turns) -> Turns:
    return _with_arguments(
        turns,
        lambda given: given if isinstance(given, str) else json.dumps(given, ensure_ascii=False),
    )


def null_beside_calls(turns: Turns) -> Turns:
    return [t | {"content": t["content"] or None} if t.get("tool_calls") else t for t in turns]


def empty_reasoning(turns: Turns) -> Turns:
    return [{"reasoning_content": ""} | t if t["role"] == "assistant" else t for t in turns]


def _first_systems(turns: Turns) -> int:
    return len(list(itertools.takewhile(lambda turn: turn["role"] == "system", turns)))


def _call_of(result: Json, waiting: list[Json]) -> Json | None:
    if given := result.get("tool_call_id"):
        return next((call for call in waiting if call["id"] == given), None)
    named = (call for call in waiting if call["function"]["name"] == result.get("name"))
    return next(itertools.chain(named, waiting), None)


def _short(call_id: str) -> str:
    if re.fullmatch("[A-Za-z0-9]{9}", call_id):
        return call_id
    return base64.b32encode(hashlib.blake2b(call_id.encode()).digest()).decode()[:9]


def _as_user(results: Turns) -> Json:
    texts = (
        RESULT.format(name=r.get("name", "that was called"), content=r["content"]) for r in results
    )
    return {"role": "user", "content": joined(*texts)}


def _merged(turns: Turns, role: str) -> Turns:
    written: Turns = []
    for turn in turns:
        if (
            written
            and written[-1]["role"] == turn["role"] == role
            and "tool_calls" not in written[-1]
        ):
            earlier = written.pop()
            turn = earlier | turn | {"content": joined(earlier["content"], turn["content"])}
        written.append(turn)
    return written


def _parted(turns: Turns, before: str, filler: str, after: str) -> Turns:
    written = turns[:1]
    for previous, turn in itertools.pairwise(turns):
        if (previous["role"], turn["role"]) == (before, after):
            written.append({"role": filler, "content": FILLERS[filler]})
        written.append(turn)
    return written


def _with_calls(turns: Turns, change: Callable[[Json], Json]) -> Turns:
    key = "tool_calls"
    return [turn | {key: list(map(change, turn[key]))} if key in turn else turn for turn in turns]


def _with_arguments(turns: Turns, change: Callable[[object], object]) -> Turns:
    def changed(call: Json) -> Json:
        function = call["function"]
        return call | {"function": function | {"arguments": change(function["arguments"])}}

    return _with_calls(turns, changed)
