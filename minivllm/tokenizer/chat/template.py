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

Json = dict[str, Any]
MAX_CHARACTERS = 16 << 20


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags: ClassVar = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Let a template keep a queue of strings, as some do for the ids of calls."""
        strings = type(obj) is list and all(isinstance(each, str) for each in obj)
        return (strings and attr in ("append", "pop")) or super().is_safe_attribute(
            obj, attr, value
        )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


_SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
_SANDBOX.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False, default=list)
_SANDBOX.globals["raise_exception"] = _raise_exception
_SANDBOX.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        self.source = source
        self._special_tokens = special_tokens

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

    def syntax_error(self) -> str | None:
        try:
            _SANDBOX.parse(self.source)
        except jinja2.TemplateSyntaxError as error:
            return f"line {error.lineno}: {error.message}"
        return None

    @functools.cached_property
    def _compiled(self) -> jinja2.Template:
        return _SANDBOX.from_string(self.source)
