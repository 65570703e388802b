"""A conversation as a prompt. What the model's template cannot express is put into plain turns."""

import json
from typing import Any

from minivllm.errors import RequestError
from minivllm.tokenizer.parsers.reasoning import thinking_after
from minivllm.tokenizer.parsers.tool_calls import CLOSE, OPEN
from minivllm.tokenizer.template import Json, Template
from minivllm.wire.messages import Calling, Chat, Manifest, Thinking, Tool

PLAIN_TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content | trim }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
PLAIN_STOPS = ["\n\nUser:", "\nUser:"]  # a base model would go on to write the next turn too
TOOLS_NOTE = (
    "You can call these functions:\n<tools>\n{}\n</tools>\n\nWrite each call like this:\n"
    f'{OPEN}\n{{{{"name": <function name>, "arguments": <JSON object>}}}}\n{CLOSE}'
)


class ChatWriter:
    def __init__(self, manifest: Manifest) -> None:
        sources, special = manifest.chat_templates, manifest.special_tokens
        self.plain = "default" not in sources
        self._default = self._for_tools = Template(sources.get("default", PLAIN_TEMPLATE), special)
        if "tool_use" in sources:
            self._for_tools = Template(sources["tool_use"], special)

    def write(self, chat: Chat, turns: list[Json]) -> str:
        tools = chat.tools if chat.tool_choice != "none" else []
        template = self._for_tools if tools else self._default
        variables = json.loads(chat.variables)
        if not template.takes_calls:
            turns = _with_calls_as_text(turns)
        if tools and template.takes_tools:
            variables["tools"] = [json.loads(tool.definition) for tool in tools]
        elif tools:
            turns = _with_tools_note(turns, tools)
        if not template.takes_system:
            turns = _with_system_as_user(turns)
        return template.render(turns, **variables)

    def thinking(self, prompt: str) -> Thinking:
        return thinking_after(prompt) if self._default.thinks else "no"

    def calling(self, chat: Chat) -> Calling | None:
        if not chat.tools or chat.tool_choice == "none":
            return None
        style = self._for_tools.call_style
        if style is None and chat.tool_choice == "auto":
            raise RequestError(
                "tool_choice: auto reads calls in the Hermes, Qwen and Llama 3 formats, and this "
                "model has another; use required, or name a tool",
                "unsupported_parameter",
                "tool_choice",
            )
        return Calling(style or "hermes", [tool.name for tool in chat.tools], chat.parallel_calls)


def shortenings(turns: list[Json]) -> list[int]:
    """Where the conversation could begin instead: at a user's turn, so no call loses its result."""
    return [0, *[at for at, turn in enumerate(turns) if turn["role"] == "user" and at]]


def beginning_at(turns: list[Json], start: int) -> list[Json]:
    return [turn for at, turn in enumerate(turns) if at >= start or turn["role"] == "system"]


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _call_text(function: dict[str, Any]) -> str:
    return f"{OPEN}\n{json.dumps(function, ensure_ascii=False)}\n{CLOSE}"


def _with_calls_as_text(turns: list[Json]) -> list[Json]:
    written: list[Json] = []
    for turn, before in zip(turns, [{}, *turns], strict=False):
        if calls := turn.get("tool_calls"):
            texts = "\n".join(_call_text(call["function"]) for call in calls)
            turn = {"role": turn["role"], "content": _joined(turn["content"], texts)}
        elif turn["role"] == "tool":
            earlier = written.pop()["content"] if before.get("role") == "tool" else ""
            result = f"<tool_response>\n{turn['content']}\n</tool_response>"
            turn = {"role": "user", "content": _joined(earlier, result)}
        written.append(turn)
    return written


def _with_tools_note(turns: list[Json], tools: list[Tool]) -> list[Json]:
    note = TOOLS_NOTE.format("\n".join(tool.definition for tool in tools))
    if turns[0]["role"] == "system":
        return [turns[0] | {"content": _joined(turns[0]["content"], note)}, *turns[1:]]
    return [{"role": "system", "content": note}, *turns]


def _with_system_as_user(turns: list[Json]) -> list[Json]:
    system = _joined(*(turn["content"] for turn in turns if turn["role"] == "system"))
    others = [turn for turn in turns if turn["role"] != "system"]
    if others and others[0]["role"] == "user":
        return [others[0] | {"content": _joined(system, others[0]["content"])}, *others[1:]]
    return [{"role": "user", "content": system}, *others] if system else others
