"""The table of live changes: their routes and their bodies."""

from typing import Annotated, Any, NamedTuple

from pydantic import ConfigDict, Field, create_model

from minivllm.api.checks import WHOLE, Checked, Text, as_object
from minivllm.errors import RequestError
from minivllm.settings import LIVE_SETTINGS, MAX_WORKERS, Settings
from minivllm.wire.messages import Admin


class AdminBody(Checked):
    model_config = ConfigDict(extra="forbid")


class ModelBody(AdminBody):
    model: Annotated[Text, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
    revision: Annotated[Text, Field(min_length=1, max_length=256)] | None = None


class WorkersBody(AdminBody):
    count: Annotated[int, Field(ge=1, le=MAX_WORKERS), WHOLE]


class SnapshotBody(AdminBody):
    name: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$", max_length=100)


_LIVE: dict[str, Any] = {
    name: (field.rebuild_annotation(), Field(None, description=field.description))
    for name, field in Settings.model_fields.items()
    if name in LIVE_SETTINGS
}
ConfigBody = create_model("ConfigBody", __base__=AdminBody, **_LIVE)


class AdminRoute(NamedTuple):
    method: str
    path: str
    summary: str
    body: type[AdminBody]


ADMIN_ROUTES = {
    "model": AdminRoute("PUT", "/admin/model", "Swap the model.", ModelBody),
    "workers": AdminRoute("PUT", "/admin/workers", "Set the number of workers.", WorkersBody),
    "config": AdminRoute("PATCH", "/admin/config", "Change live settings.", ConfigBody),
    "save": AdminRoute("POST", "/admin/cache/save", "Save the prefix cache.", SnapshotBody),
    "load": AdminRoute("POST", "/admin/cache/load", "Restore a saved cache.", SnapshotBody),
}


def accept_change(action: str, fields: Any, request_id: str) -> Admin:
    body = ADMIN_ROUTES[action].body
    for name in as_object(fields).keys() - body.model_fields.keys():
        shown = ascii(name[:100])[1:-1]
        message = f"{shown} cannot be set here; this takes {', '.join(body.model_fields)}"
        raise RequestError(message, "invalid_value", shown)
    return Admin(request_id, action, body.check(fields).model_dump(exclude_unset=True))
