"""Llama 3 writes a bare `{"name": ..., "parameters": {...}}` in place of a reply."""

from minivllm.tokenizer.parsers.tool_calls import ToolCallParser, lark_tag

PYTHON_TAG = "<|python_tag|>"  # may come before a call


class Llama3Parser(ToolCallParser):
    arguments_key = "parameters"

    @staticmethod
    def matches(template: str) -> bool:
        return "ipython" in template

    @staticmethod
    def grammar_rules(parallel: bool, added_tokens: dict[str, int]) -> dict[str, str]:
        """Allow one call only, since Llama 3's template takes no more back."""
        tag = f"{lark_tag(PYTHON_TAG, added_tokens)}? " if PYTHON_TAG in added_tokens else ""
        return {"calls": f"{tag}call", "TEXT": r"/\s*[^{\s](?s:.*)/", "start": "TEXT | calls"}

    def _initial(self, character: str) -> None:
        self._before_json(character)

    def _is_call(self, name: str, has_arguments: bool) -> bool:
        return has_arguments and name in self._calling.names  # other JSON is the answer itself
