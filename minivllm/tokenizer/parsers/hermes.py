"""Hermes and Qwen write `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, anywhere."""

from minivllm.tokenizer.parsers.tool_calls import CLOSE, OPEN, ToolCallParser, lark_tag


class HermesParser(ToolCallParser):
    arguments_key = "arguments"

    @staticmethod
    def matches(template: str) -> bool:
        return OPEN in template and "<function=" not in template

    @staticmethod
    def grammar_rules(parallel: bool, added_tokens: dict[str, int]) -> dict[str, str]:
        opener, closer = (lark_tag(tag, added_tokens) for tag in (OPEN, CLOSE))
        return {
            "inside": f'"\\n" call "\\n" {closer}',
            "rest": f'inside ("\\n" {opener} inside)*' if parallel else "inside",
            "calls": f"{opener} rest",
            "TEXT": "/(?s:.*)/",
            "start": "TEXT | lead rest",
            "lead" if OPEN in added_tokens else "lead[lazy]": f"TEXT {opener}",
        }

    def flush(self, truncated: bool) -> str:
        in_call = self._state in (self._before_json, self._head)
        return "" if truncated and in_call else super().flush(truncated)

    def _text(self, character: str) -> None:
        """Hold back what may be the opening tag, and the space before it."""
        self._held += character
        if self._held.endswith(OPEN):
            self._state = self._before_json
        elif not OPEN.startswith(self._held.lstrip()):
            self._release(len(self._held.removesuffix("<").rstrip()))

    def _after_call(self, character: str) -> None:
        super()._after_call(character)
        if self._held == OPEN:
            self._state = self._before_json
