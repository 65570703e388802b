"""A conversation as a prompt, reshaped as far as the model's template needs."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from minivllm.api.checks import invalid
from minivllm.errors import RequestError
from minivllm.tokenizer.chat import conventions
from minivllm.tokenizer.chat.learning import Prober, learn_markup
from minivllm.tokenizer.chat.learning_calls import KEY, OTHER_KEY, VALUE, learn_calls, probe_calls
from minivllm.tokenizer.chat.parts import PartsWriter
from minivllm.tokenizer.chat.reshaping import (
    AS_TEXT,
    PLAIN,
    PROBE_TOOLS,
    Shape,
    conversation,
    probe_shape,
)
from minivllm.tokenizer.chat.rewrites import (
    Turns,
    arguments_as_text,
    empty_reasoning,
    joined,
    null_beside_calls,
    results_as_user,
)
from minivllm.tokenizer.chat.template import ChatTemplate, Json
from minivllm.tokenizer.parsers import harmony
from minivllm.wire.messages import Chat, Markup, Thinking

_PROPERTIES = {key: {"type": "string", "description": "A text."} for key in (KEY, OTHER_KEY)}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": [KEY]}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "A tool.", "parameters": _PARAMETERS},
    }
    for name in PROBE_TOOLS
]
_OF_FIELDS = {arguments_as_text, null_beside_calls, empty_reasoning}  # these keep a turn whole
_CONTINUE = "zqcontinuez"  # marks the end of a message that the reply goes on from


class ChatRenderer:
    """One template, and what was learnt from it. `added` says which added tokens are special."""

    def __init__(
        self, template: ChatTemplate, added: Mapping[str, bool], ends: list[str], image: str = ""
    ) -> None:
        """`image` is the model's placeholder for one, if it sees."""
        self._template = template
        self._writer = PartsWriter(template, image)
        self.shows_tools = PROBE_TOOLS[0] in self._attempt(tools=_TOOLS)
        self._no_tools: Json = {} if self._attempt() else {"tools": []}  # some cannot take None
        self._probe_variables = {"tools": _TOOLS} if self.shows_tools else {}
        self._calls = conventions.usual_format(template.source, added)
        self._shape = Shape()
        self._reasoning_key = "reasoning_content"
        self.markup = Markup(calls=self._calls)
        self.learnt_calls = False
        if self.shows_tools or self._attempt():
            self._learn(ends)
        markers = self.markers()
        self.markup.tags = [tag for tag in added if added[tag] and tag in markers]

    def markers(self) -> str:
        """Return a text in which every marker can be found."""
        return "".join(harmony.TAGS) if self.markup.harmony else repr(self.markup)

    def render(self, chat: Chat, turns: Turns) -> str:
        """Where the template fails on a conversation or a tool, try plainer forms of them."""
        tools = [json.loads(tool.definition) for tool in chat.tools if chat.tool_choice != "none"]
        variables = json.loads(chat.variables)
        if chat.continue_final:
            variables["add_generation_prompt"] = False
            turns = [*turns[:-1], turns[-1] | {"content": turns[-1]["content"] + _CONTINUE}]
        marks = [image.mark for image in chat.images]
        errors = []
        for shaped, shown in self._forms(turns, tools):
            try:
                text = self._writer.render(shaped, marks, **variables | shown)
            except RequestError as error:
                errors.append(error)
            else:
                return _up_to_mark(text) if chat.continue_final else text
        raise errors[0]

    def thinking(self, chat: Chat, prompt: str) -> Thinking:
        """Return whether the reply begins with reasoning. A prompt may end with either marker."""
        markup, end = self.markup, prompt.rstrip()
        if markup.end_think and end.endswith(markup.think):
            return "begun"
        return "no" if chat.continue_final or end.endswith(markup.end_think) else "may"

    def describe(self) -> dict[str, Any]:
        """Return what was learnt, for the log."""
        markup = self.markup
        example = " ".join(conventions.example_call(self._calls).split())
        return {
            "tools": "shown by the template" if self.shows_tools else "put in the system message",
            "calls": "Harmony" if markup.harmony else example,
            "calls_from": "the template" if self.learnt_calls else "convention",
            "reasoning": "Harmony"
            if markup.harmony
            else f"{markup.think} {markup.end_think}".strip() or "none",
            "rewrites": ",".join(self._shape.names()) or "none",
        }

    def _learn(self, ends: list[str]) -> None:
        def render(turns: Turns, **variables: object) -> str:
            return self._writer.render(turns, **self._probe_variables | variables)

        self._shape = probe_shape(render, self._calls, Shape())
        own = Shape(self._shape.rewrites & _OF_FIELDS)
        prober = Prober(lambda turns, **more: render(own.apply(turns, self._calls), **more), ends)
        self.markup = learn_markup(prober, self._template.source, probe_calls({KEY: VALUE}))
        self._reasoning_key = prober.reasoning_key
        learnt = learn_calls(prober)
        self.learnt_calls = bool(learnt or self.markup.harmony)
        self._calls = learnt or self._calls
        self.markup.calls = None if self.markup.harmony else self._calls
        if not self.learnt_calls:  # a model that knows no tools knows no role for their results
            start = {conventions.calls_as_text} if self.shows_tools else AS_TEXT
            self._shape = probe_shape(render, self._calls, Shape(frozenset(start)))

    def _attempt(self, **variables: object) -> str:
        with contextlib.suppress(RequestError):
            return self._writer.render(conversation("U"), **variables)
        return ""

    def _forms(self, turns: Turns, tools: list[Json]) -> Iterator[tuple[Turns, Json]]:
        """Yield turns and the variable for tools, from the template's own form to the plainest."""
        key = self._reasoning_key
        turns = [
            t | {key: t["reasoning_content"]} if "reasoning_content" in t else t for t in turns
        ]
        for shape in (self._shape, self._shape.with_more(PLAIN)):
            if not tools:
                yield shape.apply(turns, self._calls), self._no_tools
                continue
            if self.shows_tools:
                shaped = shape.apply(self._with_notes(turns, [], shape), self._calls)
                yield shaped, {"tools": tools}
                yield shaped, {"tools": list(map(_completed, tools))}
            yield shape.apply(self._with_notes(turns, tools, shape), self._calls), self._no_tools

    def _with_notes(self, turns: Turns, tools: list[Json], shape: Shape) -> Turns:
        """Describe the `tools` that the template is not given, and a format that it lacks."""
        known = self.learnt_calls or self._calls is not conventions.HERMES
        if not tools and (known or "<tool_call>" in self._template.source):
            return turns
        listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        note = joined(
            conventions.TOOLS_NOTE.format(listed) * bool(tools),
            conventions.CALLS_NOTE.format(conventions.example_call(self._calls)),
            conventions.RESULTS_NOTE * (results_as_user in shape.rewrites),
        )
        return conventions.with_note(turns, note)


def _completed(tool: Json) -> Json:
    function = {"description": "", "parameters": {}} | tool["function"]
    parameters = {"type": "object", "properties": {}, "required": []} | function["parameters"]
    if isinstance(given := parameters["properties"], dict):
        parameters["properties"] = {
            key: {"description": ""} | each if isinstance(each, dict) else {"description": ""}
            for key, each in given.items()
        }
    return tool | {"function": function | {"parameters": parameters}}


def _up_to_mark(text: str) -> str:
    if _CONTINUE not in text:
        raise invalid("messages", "the model's chat template drops the message to be continued")
    return text.rpartition(_CONTINUE)[0]
