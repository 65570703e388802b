"""A model's Jinja chat template, run in a sandbox with what transformers would give it."""

import functools
import json
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from minivllm.errors import RequestError
from minivllm.tokenizer.parsers.reasoning import END_THINK, THINK
from minivllm.wire.messages import CallStyle

Json = dict[str, Any]
MAX_CHARACTERS = 16 << 20
PROBE = "zq_probe"
_QUESTION: Json = {"role": "user", "content": "?"}


class _GenerationTag(Extension):
    """It marks the assistant's words for training, and changes no text."""

    tags: ClassVar = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _environment() -> jinja2.Environment:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    return sandbox


class Template:
    """What it can express is found by trying it, since templates do not say."""

    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        self._source, self._special_tokens = source, special_tokens
        function = {"name": PROBE, "description": "", "parameters": {"properties": {}}}
        called = {"id": "123456789", "function": {"name": PROBE, "arguments": {"a": 1}}}
        caller = {"role": "assistant", "content": "", "tool_calls": [called | {"type": "function"}]}
        self.takes_system = self._shows([{"role": "system", "content": PROBE}, _QUESTION])
        self.takes_tools = self._shows(
            [_QUESTION], tools=[{"type": "function", "function": function}]
        )
        self.thinks = THINK in source or END_THINK in source
        self.takes_calls = self._shows([_QUESTION, caller])

    @property
    def call_style(self) -> CallStyle | None:
        """None if the model has a way of its own, which we cannot read."""
        if not self.takes_tools or (
            "<tool_call>" in self._source and "<function=" not in self._source
        ):
            return "hermes"  # where the template is silent, we ask for this
        return "llama3" if "ipython" in self._source else None

    def render(self, messages: list[Json], **variables: Any) -> str:
        given = {"tools": None, "documents": None, "add_generation_prompt": True} | variables
        parts, size = [], 0
        try:
            for part in self._compiled.generate(
                self._special_tokens | given | {"messages": messages}
            ):
                parts.append(part)
                if (size := size + len(part)) > MAX_CHARACTERS:
                    _refuse(f"it wrote more than {MAX_CHARACTERS} characters")
            (text := "".join(parts)).encode()  # a template can write a lone surrogate
        except Exception as error:  # the template is a program, and may fail in any way
            cause = str(error)[:500].encode(errors="replace").decode()
            message = f"messages: the model's chat template failed: {cause}"
            raise RequestError(message, "invalid_value", "messages") from None
        return text

    @functools.cached_property
    def _compiled(self) -> jinja2.Template:
        return _environment().from_string(self._source)

    def _shows(self, messages: list[Json], **variables: Any) -> bool:
        try:
            return PROBE in self.render(messages, **variables)
        except RequestError:
            return False
