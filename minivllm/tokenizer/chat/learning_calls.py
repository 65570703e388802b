"""Learn how a model writes tool calls, by rendering marked ones and seeing what lies between."""

import contextlib
import json
import re

from minivllm.tokenizer.chat.learning import CONTENT, Prober, distinct
from minivllm.tokenizer.chat.reshaping import PROBE_TOOLS, probe_call
from minivllm.tokenizer.chat.template import Json
from minivllm.tokenizer.parsers.markers import atoms, common_prefix, is_tagged
from minivllm.wire.messages import CallFormat, ValueFormat

KEY, OTHER_KEY, VALUE, NUMBER = "zqka", "zqkb", "zqvalue", 7081
IDS = ("zqida5678", "zqidb5678")
NAME = "{name}"
_SLOTS = dict.fromkeys(PROBE_TOOLS, NAME) | dict.fromkeys(IDS, "{id}") | {KEY: "{key}"}
_JSON = re.compile(rf'\{{\s*"\{{key\}}"\s*:\s*"{VALUE}"\s*\}}')
# A value of each other type, and how a template may write it.
_SAMPLES = {
    "number": (NUMBER, f"{NUMBER}"),
    "boolean": (True, "[Tt]rue"),
    "null": (None, "null|None"),
    "array": ([NUMBER], rf"\[\s*{NUMBER}\s*\]"),
    "object": ({OTHER_KEY: NUMBER}, rf"\{{\W*{OTHER_KEY}\W*{NUMBER}\s*\}}"),
}
_AWKWARD = f"{VALUE}\\\n<&{VALUE}"


def probe_calls(*arguments: Json) -> list[Json]:
    return list(map(probe_call, PROBE_TOOLS, arguments, IDS))


def learn_calls(prober: Prober) -> CallFormat | None:
    """Return None if the template shows no calls, or writes them in a way that we cannot follow."""
    one = {KEY: VALUE}
    text = _written(prober, one)
    if NAME not in text or VALUE not in text:
        return None
    try:
        form, last = _as_object(text) or _as_json(text) or _as_pairs(prober, text)
        # What is left of each rendering, once the calls themselves are cut out.
        call = text[text.index(form.head) : text.rindex(last) + len(last)]
    except ValueError:
        return None
    start, _, end = text.partition(call)
    form.end = prober.up_to_end(end)
    if len(pieces := _written(prober, one, one).split(call)) == 3:
        form.between = pieces[1]
        form.end = max(form.end, prober.up_to_end(pieces[2]), key=len)  # some close only a run
    starts = [*_written(prober, one, reasoned=True).split(call)[:-1], start]
    form.first = distinct([each.lstrip() for each in starts])
    before = _written(prober, one, content=CONTENT).partition(call)[0]
    _, found, later = before.partition(CONTENT)
    usable = found and (later.strip() or form.layout == "object")
    form.anywhere = distinct([*filter(is_tagged, form.first), *[later] * bool(usable)])
    return form


def _written(prober: Prober, *arguments: Json, reasoned: bool = False, content: str = "") -> str:
    """Return a reply with these calls, and with slots in place of their marks and numbers."""
    text = prober.reply(reasoned, content=content, tool_calls=probe_calls(*arguments))
    text = re.sub("|".join(_SLOTS), lambda mark: _SLOTS[mark[0]], text)
    return "".join("{index}" if atom in ("0", "1", "2") else atom for atom in atoms(text))


def _as_object(text: str) -> tuple[CallFormat, str] | None:
    """Return the format, without the markers round its calls, and the text that ends a call."""
    if not (arguments := _JSON.search(text)):
        return None
    numbered = text.replace("{index}", "1234567")  # which is as long
    for start in reversed(range(min(text.index(NAME), arguments.start()))):
        with contextlib.suppress(ValueError, AttributeError, KeyError):
            members, end = json.JSONDecoder().raw_decode(numbered, start)
            keys = {json.dumps(value): key for key, value in members.items()}
            head, tail = text[start : arguments.start()], text[arguments.end() : end]
            names = keys[json.dumps(NAME)], keys[json.dumps({"{key}": VALUE})]
            return CallFormat("object", [], [], head, None, "", tail, *names), arguments[0] + tail
    return None


def _as_json(text: str) -> tuple[CallFormat, str] | None:
    if not (arguments := _JSON.search(text)):
        return None
    head = text[text.index(NAME, 0, arguments.start()) : arguments.start()]
    return CallFormat("json", [], [], head, None, ""), arguments[0]


def _as_pairs(prober: Prober, text: str) -> tuple[CallFormat, str]:
    """Raise ValueError unless the text has the name, the key and the value, in that order."""
    before, after = text.split(VALUE)
    up_to_key, opener = before[before.index(NAME) :].split("{key}")
    empty = _written(prober, {})
    head = common_prefix(up_to_key, empty[empty.index(NAME) :])
    gap = _written(prober, {KEY: VALUE, OTHER_KEY: VALUE}).split(VALUE)[1].split(OTHER_KEY)[0]
    closer = common_prefix(gap, after)
    form = CallFormat("pairs", [], [], head, None, "")
    form.first_key, form.next_key = up_to_key.removeprefix(head), gap.removeprefix(closer)

    def add(kind: str, value: object, written: str) -> None:
        rest = re.escape(after.removeprefix(closer))
        own = _written(prober, {KEY: value}).partition("{key}")[2]
        if found := re.fullmatch(f"(.*?)(?:{written})(.*){rest}", own, re.DOTALL):
            alike = [each for each in form.values if (each.opener, each.closer) == found.groups()]
            if not alike:
                form.values.append(ValueFormat(found[1], found[2], [kind]))
            elif kind not in alike[0].types:
                alike[0].types.append(kind)

    if closer.strip() and _AWKWARD in _written(prober, {KEY: _AWKWARD}):  # else it is a literal
        form.values.append(ValueFormat(opener, closer, ["string"]))
        add("string", _AWKWARD, re.escape(_AWKWARD))  # which may be put in a CDATA section
    for kind, (value, written) in _SAMPLES.items():
        add(kind, value, written)
    if not form.values:
        raise ValueError("no value can be read")
    if is_tagged(closer) and opener.endswith(closer):
        form.quote = closer
    return form, VALUE + closer
