"""The OpenAPI document, made from the models that check requests and the types of the replies."""

import re
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from minivllm import __version__
from minivllm.api import shapes
from minivllm.api.admin import ADMIN_ROUTES, KeysBody
from minivllm.api.checks import Checked, Json
from minivllm.api.dialects.responses import queries
from minivllm.api.dialects.responses import shapes as stored
from minivllm.api.endpoints import ENDPOINTS, LISTINGS, dialect_of

SSE = "text/event-stream"
SECURITY = {
    "key": {"type": "http", "scheme": "bearer"},
    "key_header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    "admin_key": {"type": "http", "scheme": "bearer"},
}


class Operation(NamedTuple):
    method: str
    path: str
    summary: str
    reply: Any
    body: Any = None
    event: Any = None
    event_media: str = SSE
    query: type[Checked] | None = None


RESPONSE = "/v1/responses/{id}"
OTHERS = [
    Operation("get", "/v1/models", "List the models.", shapes.Models),
    Operation("get", "/v1/models/{model}", "Describe a model.", shapes.ModelCard),
    Operation("get", "/health", "200 if requests can be served now, else 503.", dict[str, str]),
    Operation("get", "/server/stats", "The scheduler's latest figures.", Json),
    Operation("get", "/admin/stats", "The same, for the admin key.", Json),
    Operation("get", "/metrics", "Figures for Prometheus.", str),
    Operation("get", "/admin/metrics", "The same, with those of every key.", str),
    Operation("get", "/admin/keys", "List the named keys, with their limits and usage.", Json),
    Operation("put", "/admin/keys", "Replace the named keys.", Json, KeysBody),
    Operation(
        "get",
        RESPONSE,
        "Read a stored response.",
        stored.Response,
        event=stored.Event,
        query=queries.Retrieval,
    ),
    Operation("delete", RESPONSE, "Forget a stored response.", stored.Deleted),
    Operation("post", f"{RESPONSE}/cancel", "Stop a background response.", stored.Response),
    Operation(
        "get",
        f"{RESPONSE}/input_items",
        "List a stored response's input.",
        stored.ItemList,
        query=queries.Listing,
    ),
]


def document(keyed: bool) -> Json:
    operations = _operations()
    kinds = [k for each in operations for k in (each.reply, each.body, each.event, _error(each))]
    found, shared = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in dict.fromkeys(kinds) if kind],
        ref_template="#/components/schemas/{model}",
    )
    schemas = {kind: schema for (kind, _), schema in found.items()}
    paths: Json = {}
    for each in operations:
        paths.setdefault(each.path, {})[each.method] = _describe(each, schemas)
        if names := re.findall(r"{(\w+)}", each.path):
            in_path = {"in": "path", "required": True, "schema": {"type": "string"}}
            paths[each.path]["parameters"] = [{"name": name, **in_path} for name in names]
    for path in ("/metrics", "/admin/metrics"):
        paths[path]["get"]["responses"]["200"]["content"] = {"text/plain": {}}
    paths["/health"]["get"]["security"] = []
    return {
        "openapi": "3.1.0",
        "info": {"title": "minivllm", "version": __version__},
        "paths": paths,
        "security": [{"key": []}, {"key_header": []}] if keyed else [],
        "components": {"schemas": shared["$defs"], "securitySchemes": SECURITY},
    }


def _operations() -> list[Operation]:
    return [
        *(
            Operation(
                "post", path, e.summary, e.reply_type, e.body_type, e.event_type, e.event_media
            )
            for path, e in ENDPOINTS.items()
        ),
        *(Operation("get", path, each.summary, each.reply_type) for path, each in LISTINGS.items()),
        *OTHERS,
        *(
            Operation(r.method.lower(), r.path, r.summary, Json, r.body)
            for r in ADMIN_ROUTES.values()
        ),
    ]


def _error(operation: Operation) -> type:
    return dialect_of(operation.path, {}).error_type


def _describe(operation: Operation, schemas: dict[Any, Json]) -> Json:
    def content(kind: Any) -> Json:
        return {"application/json": {"schema": schemas[kind]}}

    replies = content(operation.reply)
    if operation.event:
        event = schemas[operation.event]
        replies[operation.event_media] = {
            "schema": _sse(event) if operation.event_media == SSE else event
        }
    described: Json = {
        "summary": operation.summary,
        "responses": {
            "200": {"description": "The reply.", "content": replies},
            "default": {"description": "An error.", "content": content(_error(operation))},
        },
    }
    if operation.body:
        described["requestBody"] = {"required": True, "content": content(operation.body)}
    if operation.query:
        fields = operation.query.model_json_schema()["properties"]
        described["parameters"] = [{"name": n, "in": "query", "schema": fields[n]} for n in fields]
    if operation.path.startswith("/admin/"):
        described["security"] = [{"admin_key": []}]
    return described


def _sse(event: Json) -> Json:
    data = {"contentMediaType": "application/json", "contentSchema": event}
    about = "The data may also be an error, and in OpenAI's completions the last is [DONE]."
    return {"type": "object", "description": about, "properties": {"data": data}}
