"""JSON schemas as people's tools write them, turned into schemas that llguidance enforces."""

import json
from typing import Any

from minivllm.wire.messages import Schema

# With free whitespace a small model can fill its whole reply with spaces.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def enforceable(schema: Schema, tool: str | None = None) -> dict[str, Any]:
    return dict(json.loads(schema.text))


def json_rule(schema: dict[str, Any]) -> str:
    """Return the Lark rule for a schema that `enforceable` has given."""
    return f"%json {json.dumps(schema | {'x-guidance': LAYOUT})}"
