"""A model's chat templates, and how they have a request's reply parsed and guided."""

import json
import re
from pathlib import Path

from msgspec.structs import replace
from tokenizers import Tokenizer

from minivllm.errors import SettingsError
from minivllm.tokenizer.chat.renderer import ChatRenderer
from minivllm.tokenizer.chat.rewrites import Turns
from minivllm.tokenizer.chat.template import ChatTemplate
from minivllm.tokenizer.grammars.calls import guided_types
from minivllm.tokenizer.grammars.reply import ReplyGrammar
from minivllm.tokenizer.images.layouts import FAMILIES
from minivllm.tokenizer.parsers.literals import argument_types
from minivllm.utils.logs import log
from minivllm.utils.text import decode
from minivllm.wire import messages as m

PLAIN_TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content | trim }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
PLAIN_STOPS = ["\n\nUser:", "\nUser:"]  # a base model would go on to write the next turn too


class ChatModel:
    def __init__(self, manifest: m.Manifest, tokenizer: Tokenizer, source: str | None) -> None:
        """A template's `source` takes the place of the model's own."""
        sources = manifest.chat_templates if source is None else {"default": source}
        self.source = sources.get("default", "")
        self.plain = "default" not in sources
        added = tokenizer.get_added_tokens_decoder()
        self._end_tokens = list(filter(None, map(tokenizer.id_to_token, manifest.eos_tokens)))
        special = {token.content: token.special for token in added.values()}
        image = FAMILIES[manifest.vision.family].placeholder if manifest.vision else ""

        def learn(text: str) -> ChatRenderer:
            template = ChatTemplate(text, manifest.special_tokens)
            return ChatRenderer(template, special, self._end_tokens, image)

        self._default = learn(sources.get("default", PLAIN_TEMPLATE))
        self._for_tools = learn(sources["tool_use"]) if "tool_use" in sources else self._default
        markers = self._default.markers() + self._for_tools.markers()
        # llguidance takes any added token in angle brackets for a special one.
        self._tags = {
            token.content: number
            for number, token in added.items()
            if token.content in markers and (token.special or re.fullmatch("<.*>", token.content))
        }
        self.thinks = bool(self._default.markup.end_think or self._default.markup.harmony)
        origin = "none" if self.plain else "the model" if source is None else "chat_template"
        log.info("chat template", source=origin, **self._for_tools.describe())

    def render(self, chat: m.Chat, turns: Turns) -> str:
        return self._renderer(chat).render(chat, turns)

    def prepare(self, request: m.Request, prompt: str, shared: m.SequenceRequest) -> str | None:
        """Say in `shared` how the reply to this prompt is parsed. Return its grammar, if any."""
        chat = request.prompts[0]
        assert isinstance(chat, m.Chat)
        renderer = self._renderer(chat)
        markup = renderer.markup
        allowed = [chat.only_tool] if chat.only_tool else chat.allowed_tools
        tools = [t for t in _shown_tools(chat) if allowed is None or t.name in allowed]
        shared.stop = request.stop + PLAIN_STOPS * self.plain
        shared.thinking = renderer.thinking(chat, prompt)
        shared.markup = markup if tools else _without_calls(markup, shared.thinking)
        grammar = ReplyGrammar(markup, self._tags, self._end_tokens, request.schema, tuple(tools))
        grammar.must_call = chat.tool_choice == "required"
        grammar.restricted = len(tools) < len(_shown_tools(chat))
        grammar.parallel = chat.parallel_calls and not chat.only_tool
        grammar.thinking = shared.thinking
        if chat.thinking_budget is not None and chat.thinking_budget + 1 < shared.max_tokens:
            grammar.thinking_budget = chat.thinking_budget
        text = grammar.text()
        if tools:
            shared.calling = _calling(tools, markup.calls, chat.parallel_calls, guided=bool(text))
        return text

    def _renderer(self, chat: m.Chat) -> ChatRenderer:
        return self._for_tools if _shown_tools(chat) else self._default


def read_template(path: Path) -> str:
    try:
        source = decode(path.read_bytes()).replace("\r\n", "\n")
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        raise SettingsError(f"cannot read the chat_template {path}: {cause}") from None
    if cause := ChatTemplate(source, {}).syntax_error():
        raise SettingsError(f"the chat_template {path} is not valid Jinja: {cause}")
    if "messages" not in source:
        raise SettingsError(f"the chat_template {path} never uses `messages`")
    return source


def truncation_points(turns: Turns) -> list[int]:
    """Return where a truncated chat may begin: at a user's turn, so no call loses its result."""
    return [0, *[at for at, turn in enumerate(turns) if turn["role"] == "user" and at]]


def truncate_turns(turns: Turns, start: int) -> Turns:
    return [turn for at, turn in enumerate(turns) if at >= start or turn["role"] == "system"]


def _shown_tools(chat: m.Chat) -> list[m.Tool]:
    return chat.tools if chat.tool_choice != "none" else []


def _without_calls(markup: m.Markup, thinking: m.Thinking) -> m.Markup | None:
    """Return what is left to parse in a reply with no tools: as a rule, nothing."""
    markers = "".join([markup.think, markup.end_think, *markup.openers, *markup.closers])
    if markup.harmony:
        return markup
    if thinking == "no" and not (markup.openers or markup.closers):
        return None
    return replace(markup, calls=None, tags=[tag for tag in markup.tags if tag in markers])


def _calling(
    tools: list[m.Tool], form: m.CallFormat | None, parallel: bool, guided: bool
) -> m.Calling:
    calling = m.Calling(form.layout if form else "harmony", [t.name for t in tools], parallel)
    for tool in tools if form and form.layout == "pairs" else ():
        stated = argument_types(json.loads(tool.parameters.text))
        calling.types[tool.name] = guided_types(tool, form) if form and guided else stated
    return calling
