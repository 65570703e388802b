"""The HTTP routes."""

from functools import cache, partial
from typing import Any

from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from minivllm.api.admin import ADMIN_ROUTES, KeysBody, accept_change
from minivllm.api.checks import as_object, invalid
from minivllm.api.dialects import anthropic, openai
from minivllm.api.dialects.base import Endpoint
from minivllm.api.dialects.responses import CreateResponse
from minivllm.api.endpoints import ENDPOINTS, LISTINGS, Listing, speaks_anthropic
from minivllm.api.served import Catalog
from minivllm.errors import RequestError, internal_error
from minivllm.frontend import page
from minivllm.frontend.gateway import Gateway, catch_bugs
from minivllm.frontend.http import openapi
from minivllm.frontend.http.responses import Exchange, error_response, json_response
from minivllm.frontend.http.stored import StoredRoutes
from minivllm.frontend.http.uploads import check_body, read_body
from minivllm.frontend.intake import detached
from minivllm.frontend.metrics import Metrics
from minivllm.utils.logs import log


def routed(gateway: Gateway) -> ASGIApp:
    routes = Routes(gateway)
    table = [
        *(Route(at, partial(routes.submit, ENDPOINTS[at]), methods=["POST"]) for at in ENDPOINTS),
        *(
            Route(route.path, partial(routes.change, action), methods=[route.method])
            for action, route in ADMIN_ROUTES.items()
        ),
        *routes.stored.table(),
        *(Route(at, partial(routes.listing, LISTINGS[at])) for at in LISTINGS),
        Route("/admin/stats", routes.stats),
        Route("/admin/metrics", routes.metrics),
        Route("/admin/keys", routes.keys, methods=["GET", "PUT"]),
        Route("/v1/models", routes.models),
        Route("/v1/models/{model:path}", routes.model),
        Route("/health", routes.health),
        Route("/server/stats", routes.stats),
        Route("/openapi.json", routes.describe),
        Route("/metrics", routes.metrics),
        *(Route(path, page.serve) for path in page.FILES),
    ]
    handlers: dict[Any, Any] = {RequestError: routes.refuse, HTTPException: routes.no_route}
    return Starlette(routes=table, exception_handlers=handlers | {Exception: routes.crashed})


class Routes:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._document = cache(openapi.document)
        self.stored = StoredRoutes(gateway)

    async def submit(self, kind: type[Endpoint], http: Request) -> ASGIApp:
        data = await read_body(http)
        if error := self._gateway.over_limit(http.scope["caller"]):  # cheap, before any parsing
            raise error
        request_id = http.scope["request_id"]
        catalog = self._catalog(http)

        def accept(fields: Any) -> Endpoint:
            if kind is CreateResponse:
                return CreateResponse(fields, request_id, catalog, self.stored.history(http))
            return kind(fields, request_id, catalog)

        with catch_bugs(request_id):
            # A short body of the Responses API can refer to a long conversation in the store.
            endpoint = await check_body(http, data, accept, slow=kind is CreateResponse)
            if isinstance(endpoint, CreateResponse):
                share = http.scope["share"]
                share.resize(max(share.size, endpoint.state.record.size()))
            if endpoint.answer is not None:
                if endpoint.loads_model:
                    self._gateway.models.open(endpoint.served.alias)
                return json_response(endpoint.answer)
            if isinstance(endpoint, CreateResponse) and endpoint.body.background:
                return self.stored.run_in_background(endpoint, http)
            writer = endpoint.stream(http.headers.get("accept", ""))
        return Exchange(self._gateway, endpoint, writer)

    async def change(self, action: str, http: Request) -> Response:
        fields = await check_body(http, await read_body(http), as_object)
        admin = accept_change(action, fields, http.scope["request_id"], self._catalog(http))
        try:
            with self._gateway.exchange(admin) as reply:
                await reply.start()
                return json_response(reply.answer or {})
        except RequestError as error:  # which the gateway has logged
            return error_response(error, http.scope)

    async def keys(self, http: Request) -> Response:
        if http.method == "PUT":
            data = await read_body(http)
            keys = await check_body(http, data, lambda body: KeysBody.check(as_object(body)).keys)
            models = [name for each in self._catalog(http).models for name in each.names]
            if conflict := self._gateway.settings.conflict_in(keys, models):
                raise invalid("keys", conflict)
            self._gateway.keys.replace(keys)
            log.info("admin change", action="keys", names=list(keys))
        return json_response(self._gateway.keys.describe())

    async def listing(self, listing: Listing, http: Request) -> Response:
        return json_response(listing.reply(self._catalog(http)))

    async def models(self, http: Request) -> Response:
        dialect = anthropic if speaks_anthropic(http.headers) else openai
        return json_response(dialect.list_models(self._catalog(http)))

    async def model(self, http: Request) -> Response:
        dialect = anthropic if speaks_anthropic(http.headers) else openai
        aliases = anthropic.MODEL_ALIASES if dialect is anthropic else ()
        served = self._catalog(http).find(http.path_params["model"], aliases)
        return json_response(dialect.model_card(served))

    async def health(self, http: Request) -> Response:
        if (status := self._gateway.status()) != "ok":
            error = RequestError(f"the server is {status}", status, status=503)
            return error_response(error, http.scope)
        return json_response({"status": status})

    async def stats(self, http: Request) -> Response:
        return json_response(self._gateway.stats(http.scope["caller"]))

    async def metrics(self, http: Request) -> Response:
        encode, content_type = choose_encoder(http.headers.get("accept", ""))
        metrics = Metrics(self._gateway, http.scope["caller"])
        return Response(encode(metrics), headers={"content-type": content_type})

    async def refuse(self, http: Request, error: Any) -> Response:
        self._gateway.outcomes.refuse(detached(error), http.scope["request_id"])
        return error_response(error, http.scope)

    async def no_route(self, http: Request, error: Any) -> Response:
        message = f"{error.detail}: {http.method} {http.scope['path'][:200]}"
        code = error.detail.lower().replace(" ", "_")
        self._gateway.outcomes.errors[code] += 1
        response = error_response(RequestError(message, code, status=error.status_code), http.scope)
        response.headers.update(error.headers or {})
        return response

    async def crashed(self, http: Request, _: Exception) -> Response:
        return await self.refuse(http, internal_error())

    async def describe(self, _: Request) -> Response:
        return json_response(self._document(self._gateway.keys.required))

    def _catalog(self, http: Request) -> Catalog:
        return self._gateway.catalog(http.scope["caller"])
