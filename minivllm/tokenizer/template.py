"""A model's Jinja chat template, run in a sandbox with what transformers would give it."""

import functools
import io
import json
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from minivllm.errors import RequestError
from minivllm.tokenizer.parsers import TOOL_PARSERS
from minivllm.tokenizer.parsers.reasoning import END_THINK, THINK

Json = dict[str, Any]
MAX_CHARACTERS = 16 << 20
PROBE = "zq_probe"
_QUESTION: Json = {"role": "user", "content": "?"}


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags: ClassVar = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


_SANDBOX = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
)
_SANDBOX.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
_SANDBOX.globals["raise_exception"] = _raise_exception
_SANDBOX.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)


class ChatTemplate:
    """A template does not declare what it supports, so each feature is probed by rendering it."""

    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        self._source = source
        self._special_tokens = special_tokens
        function = {"name": PROBE, "description": "", "parameters": {"properties": {}}}
        called = {"id": "123456789", "function": {"name": PROBE, "arguments": {"a": 1}}}
        caller = {"role": "assistant", "content": "", "tool_calls": [called | {"type": "function"}]}
        tools = [{"type": "function", "function": function}]
        self.supports_system = self._probe([{"role": "system", "content": PROBE}, _QUESTION])
        self.supports_tools = self._probe([_QUESTION], tools=tools)
        self.supports_tool_calls = self._probe([_QUESTION, caller])
        self.supports_reasoning = THINK in source or END_THINK in source

    @property
    def call_style(self) -> str | None:
        """The model's tool-call format, or None if no parser can read it."""
        if not self.supports_tools:
            return "hermes"  # which the prompt then asks for
        return next((name for name, p in TOOL_PARSERS.items() if p.matches(self._source)), None)

    def render(self, messages: list[Json], **variables: Any) -> str:
        given = {"tools": None, "documents": None, "add_generation_prompt": True} | variables
        written = io.StringIO()
        try:
            for part in self._compiled.generate(self._special_tokens | given, messages=messages):
                written.write(part)
                if written.tell() > MAX_CHARACTERS:
                    _raise_exception(f"it wrote more than {MAX_CHARACTERS} characters")
            (text := written.getvalue()).encode()  # a template can write a lone surrogate
        except Exception as error:  # the template is a program, and may fail in any way
            cause = str(error)[:500].encode(errors="replace").decode()
            message = f"messages: the model's chat template failed: {cause}"
            raise RequestError(message, "invalid_value", "messages") from None
        return text

    @functools.cached_property
    def _compiled(self) -> jinja2.Template:
        return _SANDBOX.from_string(self._source)

    def _probe(self, messages: list[Json], **variables: Any) -> bool:
        try:
            return PROBE in self.render(messages, **variables)
        except RequestError:
            return False
