"""Ask llguidance what it can compile, and bound the work that one schema may cause."""

import json
import re
import time
from typing import Any

import llguidance

Json = dict[str, Any]

# With free whitespace a small model can fill its whole reply with spaces.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# An object that takes further keys would take "\u0061" as one, with any value, in place of "a".
OPEN_OBJECT = re.compile(r'"additionalProperties": [t{]')
NO_UNICODE_ESCAPES = {"json_allowed_escapes": 'bfnrt"\\'}
LIMITS = llguidance.LLParserLimits(verbose_errors=False)
UNSATISFIABLE = "Unsatisfiable"

MAX_STEPS = 100_000
CHECK_STEPS = 50  # what a call of llguidance counts as, beside a step for every 20 characters
MAX_CPU_SECONDS = 2  # for short patterns that llguidance is slow to compile


class TooComplex(Exception):
    """The schema as a whole cannot be enforced. The text says why."""


def json_rule(schema: Json) -> str:
    """Return the Lark rule for a schema that `enforceable` has given, or for a part of one."""
    options = LAYOUT | NO_UNICODE_ESCAPES if OPEN_OBJECT.search(json.dumps(schema)) else LAYOUT
    return f"%json {json.dumps(schema | {'x-guidance': options})}"


def compile_error(schema: Json) -> str:
    """Return llguidance's objection on one line, or "" if it has none."""
    error = llguidance.LLMatcher.validate_grammar(f"start: {json_rule(schema)}", limits=LIMITS)
    lines = error.rpartition("failed to compile JSON schema: ")[2].splitlines()
    return " ".join(line for line in lines if line[:1] not in " <")[:200]


class Budget:
    """Counts the work on one schema."""

    def __init__(self) -> None:
        self._steps = 0
        self._deadline = time.thread_time() + MAX_CPU_SECONDS
        self._errors: dict[str, str] = {}

    def spend(self, steps: int = 1) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS or time.thread_time() > self._deadline:
            raise TooComplex("it is too large or too intricate")

    def compile_error(self, schema: Json) -> str:
        text = json.dumps(schema)
        self.spend(len(text) // 200)
        if text not in self._errors:
            self.spend(CHECK_STEPS + len(text) // 20)
            self._errors[text] = compile_error(schema)
        return self._errors[text]

    def is_unsatisfiable(self, schema: Json) -> bool:
        return self.compile_error(schema).startswith(UNSATISFIABLE)
