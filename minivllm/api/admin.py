"""The table of live changes: their routes and their bodies."""

from typing import Annotated, Any, NamedTuple

from pydantic import ConfigDict, Field, create_model

from minivllm.api.checks import WHOLE, Checked, Text, as_object, invalid
from minivllm.api.served import Catalog
from minivllm.errors import RequestError
from minivllm.settings import LIVE_SETTINGS, MAX_WORKERS, Settings
from minivllm.settings.adapters import MAX_ADAPTERS, AdapterName
from minivllm.settings.keys import Keys
from minivllm.wire.messages import Admin

Location = Annotated[Text, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]


class AdminBody(Checked):
    model_config = ConfigDict(extra="forbid")


class ModelBody(AdminBody):
    model: Location
    revision: Annotated[Text, Field(min_length=1, max_length=256)] | None = None


class WorkersBody(AdminBody):
    count: Annotated[int, Field(ge=1, le=MAX_WORKERS), WHOLE]


class SnapshotBody(AdminBody):
    name: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$", max_length=100)


class UnloadAdapterBody(AdminBody):
    name: AdapterName


class LoadAdapterBody(UnloadAdapterBody):
    path: Location = Field(description="A PEFT folder on the server.")
    base: Text | None = Field(None, description="The model that it is for. Unset: the main one.")


class KeysBody(AdminBody):
    keys: Keys


_LIVE: dict[str, Any] = {
    name: (field.rebuild_annotation() | None, Field(None, description=field.description))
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
    "config": AdminRoute("PATCH", "/admin/config", "Set live settings; null unsets.", ConfigBody),
    "save": AdminRoute("POST", "/admin/cache/save", "Save the prefix cache.", SnapshotBody),
    "load": AdminRoute("POST", "/admin/cache/load", "Restore a saved cache.", SnapshotBody),
    "load-adapter": AdminRoute("POST", "/admin/adapters/load", "Load an adapter.", LoadAdapterBody),
    "unload-adapter": AdminRoute("POST", "/admin/adapters/unload", "Drop one.", UnloadAdapterBody),
}


def accept_change(action: str, fields: Any, request_id: str, catalog: Catalog) -> Admin:
    body = ADMIN_ROUTES[action].body
    for name in as_object(fields).keys() - body.model_fields.keys():
        shown = ascii(name[:100])[1:-1]
        message = f"{shown} cannot be set here; this takes {', '.join(body.model_fields)}"
        raise RequestError(message, "invalid_value", shown)
    checked = body.check(fields)
    alias = _adapters_model(checked, catalog) if isinstance(checked, UnloadAdapterBody) else ""
    values = checked.model_dump(exclude_unset=True, exclude={"base"})
    nulls = dict.fromkeys(fields) if body is ConfigBody else {}
    return Admin(request_id, action, nulls | values, alias)


def _adapters_model(body: UnloadAdapterBody, catalog: Catalog) -> str:
    """Return the alias of the model whose adapters are to change."""
    same = next((each for each in catalog.models if each.is_among([body.name.lower()])), None)
    if not isinstance(body, LoadAdapterBody):
        if not (same and same.base):
            raise RequestError(f"there is no adapter {body.name}", "model_not_found", "name", 404)
        return same.alias
    alias = catalog.find(body.base).alias if body.base or not same else same.alias
    if same and not (same.base and same.alias == alias):
        raise invalid("name", f"{body.name} is taken by a model, or by another's adapter")
    siblings = [each for each in catalog.models if each.base and each.alias == alias]
    if not same and len(siblings) >= MAX_ADAPTERS:
        raise invalid("name", f"a model may have {MAX_ADAPTERS} adapters; unload one")
    return alias
