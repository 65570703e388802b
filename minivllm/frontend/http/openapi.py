"""The OpenAPI document, made from the models that check requests and the types of the replies."""

from typing import Any

from pydantic import TypeAdapter

from minivllm import __version__
from minivllm.api import shapes
from minivllm.api.admin import ADMIN_ROUTES
from minivllm.api.checks import Json
from minivllm.api.endpoints import ENDPOINTS

READS: dict[str, tuple[str, Any]] = {
    "/v1/models": ("List the served model.", shapes.Models),
    "/v1/models/{model}": ("Describe the served model.", shapes.ModelCard),
    "/health": ("200 if requests can be served now, else 503.", dict[str, str]),
    "/server/stats": ("The scheduler's latest figures.", dict[str, Any]),
    "/admin/stats": ("The same, for the admin key.", dict[str, Any]),
}
ADMIN: Json = {"security": [{"admin_key": []}]}


def document(keyed: bool) -> Json:
    kinds = [shapes.Error, *(kind for _, kind in READS.values())]
    kinds += [route.body for route in ADMIN_ROUTES.values()]
    for each in ENDPOINTS.values():
        kinds += [each.body_type, each.reply_type, each.event_type, each.error_type]
    found, shared = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in dict.fromkeys(kinds) if kind],
        ref_template="#/components/schemas/{model}",
    )

    def content(kind: Any) -> Json:
        return {"application/json": {"schema": found[kind, "validation"]}}

    def stream(kind: Any) -> Json:
        data = {"contentMediaType": "application/json", "contentSchema": found[kind, "validation"]}
        about = "The data may also be an error, and on /v1 the last is [DONE]."
        event = {"type": "object", "description": about, "properties": {"data": data}}
        return {"text/event-stream": {"schema": event}}

    def operation(summary: str, reply: Any, event: Any = None, error: Any = shapes.Error) -> Json:
        replies = content(reply) | (stream(event) if event else {})
        responses = {
            "200": {"description": "The reply.", "content": replies},
            "default": {"description": "An error.", "content": content(error)},
        }
        return {"summary": summary, "responses": responses}

    def body(kind: Any) -> Json:
        return {"requestBody": {"required": True, "content": content(kind)}}

    paths: Json = {path: {"get": operation(*read)} for path, read in READS.items()}
    for path, each in ENDPOINTS.items():
        described = operation(each.summary, each.reply_type, each.event_type, each.error_type)
        paths[path] = {"post": described | body(each.body_type)}
    for route in ADMIN_ROUTES.values():
        described = operation(route.summary, Json) | body(route.body) | ADMIN
        paths[route.path] = {route.method.lower(): described}
    paths["/metrics"] = {"get": operation("Figures for Prometheus.", dict[str, str])}
    paths["/metrics"]["get"]["responses"]["200"]["content"] = {"text/plain": {}}
    paths["/admin/stats"]["get"] |= ADMIN
    name = {"name": "model", "in": "path", "required": True, "schema": {"type": "string"}}
    paths["/v1/models/{model}"]["parameters"] = [name]
    paths["/health"]["get"]["security"] = []
    return {
        "openapi": "3.1.0",
        "info": {"title": "minivllm", "version": __version__},
        "paths": paths,
        "security": [{"key": []}] if keyed else [],
        "components": {
            "schemas": shared["$defs"],
            "securitySchemes": {
                name: {"type": "http", "scheme": "bearer"} for name in ("key", "admin_key")
            },
        },
    }
