"""The grammar of a whole reply: its reasoning, then an answer or calls."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

import llguidance
from llguidance.gbnf_to_lark import GbnfToLarkError, any_to_lark

from minivllm.errors import RequestError
from minivllm.tokenizer.grammars.calls import call_rule
from minivllm.tokenizer.grammars.lark import ANY, Lark
from minivllm.tokenizer.parsers import harmony
from minivllm.tokenizer.parsers.markers import fill, is_tagged
from minivllm.tokenizer.schemas import enforceable, json_rule
from minivllm.wire.messages import CallFormat, Markup, Schema, Thinking, Tool


@dataclass
class ReplyGrammar:
    markup: Markup
    tags: Mapping[str, int]  # as in `Lark`
    end_tokens: list[str]
    schema: Schema | None = None  # binds a reply that calls no tool
    tools: tuple[Tool, ...] = ()  # that may be called
    must_call: bool = False
    restricted: bool = False  # the prompt shows other tools too
    parallel: bool = True
    thinking: Thinking = "no"
    thinking_budget: int | None = None

    def text(self) -> str | None:
        """Return None if the model may write anything."""
        self._lark = Lark(self.tags)
        closer = harmony.END if self.markup.harmony else self.markup.end_think
        thinks = self.markup.harmony or self.thinking != "no"
        if not (thinks and self._lark.is_token(closer)):  # llguidance counts up to a token only
            self.thinking_budget = None
        strict = self.restricted or any(tool.parameters.strict for tool in self.tools)
        if not (self.schema or self.must_call or strict or self.thinking_budget is not None):
            return None
        return self._lark.text(self._harmony() if self.markup.harmony else self._reply())

    def _reply(self) -> str:
        lark, markup = self._lark, self.markup
        opener = lark.either(["", *map(lark.marker, markup.openers)])
        closer = lark.either(["", *map(lark.marker, markup.closers)])
        if self.tools and markup.calls:
            content = self._with_calls(markup.calls, opener, closer)
        else:
            content = f"{opener} {self._answer()} {closer}"
        if self.thinking == "no":
            return content
        thought = rf"{self._thought(markup.end_think)} /\n\n?/?"
        first = thought if self.thinking == "begun" else f"({lark.marker(markup.think)} {thought})?"
        return f"{first} {lark.rule(content)}"

    def _with_calls(self, form: CallFormat, opener: str, closer: str) -> str:
        lark = self._lark
        call = call_rule(lark, list(self.tools), form)
        several = self.parallel and form.between is not None and self._can_write(form.between)
        more = f"({lark.marker(form.between or '')} {call})*" * several
        calls = lark.rule(f"{call} {more} {lark.marker(form.end)}")
        anywhere = [each for each in form.anywhere if each.strip() and self._can_write(each)]
        starts = dict.fromkeys([*filter(self._can_write, form.first), *anywhere[:1]])
        options = [f"{lark.either(map(lark.marker, starts))} {calls}"]
        if self.schema and not self.must_call:
            options.append(f"{opener} {self._answer()} {closer}")
        elif not self.must_call:  # free text, but for what the parser would take for a call
            triggers = list(map(lark.trigger, anywhere))
            bare = self._bare_starts(form)
            options.append(f"{opener} {lark.free_text(triggers, bare)} {closer}")
            if anywhere:
                options.append(f"{opener} {lark.up_to(anywhere[0], triggers, bare)} {calls}")
        return lark.either(options)

    def _bare_starts(self, form: CallFormat) -> list[str]:
        starts = [each for each in form.first if not is_tagged(each)]
        if form.layout == "object":
            return [f"{each}{{".strip() for each in starts]
        return [fill(s + form.head, name=t.name).lstrip() for s in starts for t in self.tools]

    def _harmony(self) -> str:
        lark = self._lark
        again = lark.marker(f"{harmony.START}assistant")

        def header(channel: str) -> str:
            return lark.marker(f"{harmony.CHANNEL}{channel}{harmony.MESSAGE}")

        options = [] if self.must_call else [f"{header('final')} {self._answer()}"]
        if self.tools:
            head = f"{harmony.CHANNEL}commentary to=functions.{{name}} {harmony.CONSTRAIN}json"
            form = CallFormat("json", [], [], head + harmony.MESSAGE, None, "")
            options.append(call_rule(lark, list(self.tools), form))
        return (
            f"({header('analysis')} {self._thought(harmony.END)} {again})? {lark.either(options)}"
        )

    def _thought(self, closer: str) -> str:
        lark = self._lark
        if self.thinking_budget is None:
            return lark.up_to(closer)
        thought = (
            lark.rule(ANY, f"[max_tokens={self.thinking_budget}]") if self.thinking_budget else ""
        )
        return f"{thought} {lark.marker(closer)}"

    def _answer(self) -> str:
        if not (schema := self.schema):
            return self._lark.free_text()
        if schema.syntax == "json":
            return json_rule(enforceable(schema))
        if schema.syntax == "choice":
            return self._lark.either(
                json.dumps(c, ensure_ascii=False) for c in json.loads(schema.text)
            )
        if schema.syntax == "regex":
            return f"/{llguidance.regex_to_lark(schema.text, 'dw')}/"
        try:
            return f"%lark {{\n{any_to_lark(schema.text)}\n}}"
        except (GbnfToLarkError, RecursionError, KeyError, ValueError) as error:
            message = f"the grammar is neither GBNF nor Lark: {str(error)[:500]}"
            raise RequestError(message, "invalid_schema", schema.param) from None

    def _can_write(self, marker: str) -> bool:
        return not any(token in marker for token in self.end_tokens)
