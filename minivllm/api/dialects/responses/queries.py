"""The query strings of the routes that read a stored response."""

import json
from typing import Literal

from pydantic import ConfigDict, Field

from minivllm.api.checks import INT32_MAX, Checked, invalid
from minivllm.api.dialects.responses.shapes import ItemList
from minivllm.api.dialects.responses.store import Record


class Query(Checked):
    model_config = ConfigDict(strict=False)  # every value comes as text


class Retrieval(Query):
    stream: bool = False
    starting_after: int = Field(-1, ge=-1, le=INT32_MAX, description="A sequence number.")


class Listing(Query):
    after: str | None = None
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"

    def page(self, record: Record) -> ItemList:
        ids = list(record.inputs if self.order == "asc" else reversed(record.inputs))
        if self.after is not None:
            if self.after not in record.inputs:
                raise invalid("after", "the response's input has no such item")
            ids = ids[ids.index(self.after) + 1 :]
        shown = ids[: self.limit]
        return {
            "object": "list",
            "data": [json.loads(record.inputs[each]) for each in shown],
            "first_id": shown[0] if shown else "",
            "last_id": shown[-1] if shown else "",
            "has_more": len(ids) > len(shown),
        }
