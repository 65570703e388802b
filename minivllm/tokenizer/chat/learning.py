"""Learn how a model marks its replies, by rendering marked ones and seeing what lies between."""

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass

from minivllm.errors import RequestError
from minivllm.tokenizer.chat.template import Json
from minivllm.tokenizer.parsers.harmony import is_harmony
from minivllm.tokenizer.parsers.markers import TAG, after_common_prefix, atoms, is_tagged, pattern
from minivllm.wire.messages import Markup

QUESTION, CONTENT, REASONING = "zqquestion", "zqcontent", "zqreasoning"
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought", "tool_plan")
THINKING_ON = {"enable_thinking": True, "thinking": True}
# For a template that never writes reasoning, but knows its tags.
USUAL_TAGS = {"<think>": "</think>", "[THINK]": "[/THINK]"}
LEAD_ATOMS = 4  # of the prompt's end, that stand for an opener where a reply has none


@dataclass
class Prober:
    """Renders replies to one question."""

    render: Callable[..., str]  # takes turns and the template's variables
    end_tokens: list[str]
    think: str = ""
    end_think: str = ""
    reasoning_key: str = REASONING_KEYS[0]

    def after_question(self, *turns: Json, **variables: object) -> str:
        """Return what follows the question, or "" if the template refuses these turns."""
        asked = [{"role": "user", "content": QUESTION}, *turns]
        with contextlib.suppress(RequestError):
            text = self.render(asked, add_generation_prompt=not turns, **variables)
            return text.partition(QUESTION)[2]
        return ""

    def reply(self, reasoned: bool = False, **fields: object) -> str:
        """Return an assistant's turn as the model would write it, from the end of any reasoning."""
        turn = {"role": "assistant", "content": "", **fields}
        if reasoned:
            text = self.after_question(turn | {self.reasoning_key: REASONING}, **THINKING_ON)
            return text.partition(REASONING)[2].partition(self.end_think or QUESTION)[2]
        text = after_common_prefix(self.after_question(turn), self.after_question())
        begun = self.after_question().rstrip().endswith(self.think)
        empty = pattern(self.end_think if begun else self.think + self.end_think).match(text)
        return text[empty.end() :] if empty else text

    def up_to_end(self, marker: str) -> str:
        """Cut a reply's last marker where the model stops."""
        for token in self.end_tokens:
            marker = marker.partition(token)[0]
        return marker.rstrip()


def learn_markup(prober: Prober, source: str, calls: list[Json]) -> Markup:
    """Return all but the format of calls. Some templates write reasoning only beside `calls`."""
    _learn_reasoning(prober, source, calls)
    if is_harmony(prober.after_question({"role": "assistant", "content": CONTENT})):
        return Markup(harmony=True)
    replies = [prober.reply(reasoned, content=CONTENT) for reasoned in (False, True)]
    closer = prober.up_to_end(replies[0].partition(CONTENT)[2])
    replies.append(prober.reply(content=CONTENT, tool_calls=calls))
    before = [reply.partition(CONTENT)[0] for reply in replies if CONTENT in reply]
    return Markup(
        think=prober.think,
        end_think=prober.end_think,
        openers=distinct([each.lstrip() for each in before if each.strip() and "zq" not in each]),
        closers=[closer] * is_tagged(closer),
    )


def distinct(markers: list[str]) -> list[str]:
    """Keep the first of those that differ only in their space."""
    return list({"".join(each.split()): each for each in reversed(markers)}.values())[::-1]


def _learn_reasoning(prober: Prober, source: str, calls: list[Json]) -> None:
    for key in (key for key in REASONING_KEYS if key in source):
        for fields in ({"content": CONTENT}, {"content": "", "tool_calls": calls}):
            turn = {"role": "assistant", key: REASONING, **fields}
            before, found, after = prober.after_question(turn, **THINKING_ON).partition(REASONING)
            between = after.partition("zq")[0]
            closer = between[: tag.end()] if (tag := TAG.search(between)) else between
            if found and closer.strip():
                prober.reasoning_key = key
                prober.think, prober.end_think = _opener(prober, before), closer.strip()
                return
    for opener, closer in USUAL_TAGS.items():
        if opener in source or closer in source:
            prober.think, prober.end_think = opener, closer


def _opener(prober: Prober, before: str) -> str:
    """Return what comes before reasoning, and not before an answer or in every prompt."""
    answer, question = {"role": "assistant", "content": CONTENT}, {"role": "user", "content": "?"}
    prompt = prober.after_question(**THINKING_ON)
    others = (prober.after_question(answer, question), prompt)
    opener = max((after_common_prefix(before, each) for each in others), key=len).strip()
    if (
        not opener
        and (tag := re.search(rf"({TAG.pattern})\s*$", before))
        and "think" in tag[0].lower()
    ):
        return tag[1]
    return opener or "".join(atoms(prompt.rstrip())[-LEAD_ATOMS:]).lstrip()
