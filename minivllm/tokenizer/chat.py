"""A conversation as a prompt. What the model's template cannot express is put into plain turns."""

import json

from minivllm.errors import RequestError
from minivllm.tokenizer.parsers.reasoning import END_THINK, THINK
from minivllm.tokenizer.parsers.tool_calls import CLOSE, OPEN
from minivllm.tokenizer.template import ChatTemplate, Json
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


class ChatRenderer:
    def __init__(self, manifest: Manifest) -> None:
        self.plain = "default" not in manifest.chat_templates
        sources = {"default": PLAIN_TEMPLATE} | manifest.chat_templates
        self._default = self._for_tools = ChatTemplate(sources["default"], manifest.special_tokens)
        if "tool_use" in sources:
            self._for_tools = ChatTemplate(sources["tool_use"], manifest.special_tokens)

    def render(self, chat: Chat, turns: list[Json]) -> str:
        tools = chat.tools if chat.tool_choice != "none" else []
        template = self._for_tools if tools else self._default
        variables = json.loads(chat.variables)
        if not template.supports_tool_calls:
            turns = _with_calls_as_text(turns)
        if tools and template.supports_tools:
            variables["tools"] = [json.loads(tool.definition) for tool in tools]
        elif tools:
            turns = _with_tools_note(turns, tools)
        if not template.supports_system:
            turns = _with_system_as_user(turns)
        return template.render(turns, **variables)

    def thinking(self, prompt: str) -> Thinking:
        """Return whether the reply begins with reasoning. A template may end with either tag."""
        if not self._default.supports_reasoning or prompt.rstrip().endswith(END_THINK):
            return "no"
        return "begun" if prompt.rstrip().endswith(THINK) else "may"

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


def truncation_points(turns: list[Json]) -> list[int]:
    """Return where a truncated chat may begin: at a user's turn, so no call loses its result."""
    return [0, *[at for at, turn in enumerate(turns) if turn["role"] == "user" and at]]


def truncate_turns(turns: list[Json], start: int) -> list[Json]:
    return [turn for at, turn in enumerate(turns) if at >= start or turn["role"] == "system"]


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _with_calls_as_text(turns: list[Json]) -> list[Json]:
    written: list[Json] = []
    for turn, previous in zip(turns, [{}, *turns], strict=False):
        if calls := turn.get("tool_calls"):
            bodies = (json.dumps(call["function"], ensure_ascii=False) for call in calls)
            texts = "\n".join(f"{OPEN}\n{body}\n{CLOSE}" for body in bodies)
            turn = {"role": turn["role"], "content": _joined(turn["content"], texts)}
        elif turn["role"] == "tool":
            earlier = written.pop()["content"] if previous.get("role") == "tool" else ""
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
