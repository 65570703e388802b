"""The routes of stored responses, and the responses that run in the background."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from minivllm.api.checks import invalid
from minivllm.api.dialects.responses import CreateResponse, queries
from minivllm.api.dialects.responses.events import EventWriter
from minivllm.api.dialects.responses.store import History, Record, ResponseStore
from minivllm.errors import RequestError
from minivllm.frontend.gateway import Gateway
from minivllm.frontend.http import responses
from minivllm.frontend.http.responses import JSON, UNBUFFERED, json_response


class BackgroundRun:
    """A request with no client to wait for it. Its events collect in its record."""

    def __init__(self, gateway: Gateway, endpoint: CreateResponse, http: Request) -> None:
        self._gateway = gateway
        self._endpoint = endpoint
        self._exchange = contextlib.ExitStack()
        route = f"POST {http.scope['path']}"
        exchange = gateway.exchange(endpoint.request, route, http.headers, http.scope["caller"])
        self._reply = self._exchange.enter_context(exchange)  # here, so a refusal is a real status
        self._changed = asyncio.Event()
        self._writer = EventWriter(endpoint.state)
        self._writer.queue()
        self.task = asyncio.create_task(self._run())

    async def cancel(self) -> None:
        self._gateway.fail(self._reply, RequestError("it was cancelled", "cancelled", status=499))
        await asyncio.shield(self.task)

    async def change(self) -> None:
        """Wait for more events. After a long silence, add a sign of life to them."""
        count = len(events := self._endpoint.state.record.events)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), responses.KEEP_ALIVE)
            return
        if len(events) == count:
            self._writer.keep_alive()
            self._notify()

    async def _run(self) -> None:
        try:
            with self._exchange:
                await self._reply.start()
                self._writer.start(0, 0)
                self._notify()
                async for index, delta in self._gateway.deltas(self._reply):
                    self._writer.delta(index, delta, 0)
                    self._notify()
                self._writer.end()
        except RequestError as error:
            self._writer.error(self._endpoint.in_own_terms(error))
        self._notify()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


class StoredRoutes:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._store = ResponseStore()
        self._running: dict[str, BackgroundRun] = {}

    def table(self) -> list[Route]:
        return [
            Route("/v1/responses/{id}", self.one, methods=["GET", "DELETE"]),
            Route("/v1/responses/{id}/cancel", self.cancel, methods=["POST"]),
            Route("/v1/responses/{id}/input_items", self.input_items),
        ]

    def history(self, http: Request) -> History:
        return History(self._store, http.scope["caller"].name)

    def run_in_background(self, endpoint: CreateResponse, http: Request) -> Response:
        record = endpoint.state.record
        try:
            run = self._running[record.id] = BackgroundRun(self._gateway, endpoint, http)
        except RequestError as error:  # which the gateway has logged
            return responses.error_response(error, http.scope)
        share = http.scope["share"].hand_over()
        run.task.add_done_callback(lambda _: share.close())
        run.task.add_done_callback(lambda _: self._running.pop(record.id))
        return self._stream(record, 0) if endpoint.body.stream else _whole(record)

    async def one(self, http: Request) -> Response:
        record = self._record(http)
        if http.method == "DELETE":
            self.history(http).delete(record)
            await self._stop(record)
            return json_response({"id": record.id, "object": "response", "deleted": True})
        query = queries.Retrieval.check(dict(http.query_params))
        if not query.stream:
            return _whole(record)
        if not record.background:
            raise invalid("stream", "only a response made with background can be streamed again")
        return self._stream(record, query.starting_after + 1)

    async def cancel(self, http: Request) -> Response:
        if not (record := self._record(http)).background:
            raise RequestError("only a response made with background can be cancelled")
        await self._stop(record)
        return _whole(record)

    async def input_items(self, http: Request) -> Response:
        return json_response(
            queries.Listing.check(dict(http.query_params)).page(self._record(http))
        )

    def _record(self, http: Request) -> Record:
        return self.history(http).get(http.path_params["id"])

    async def _stop(self, record: Record) -> None:
        if run := self._running.get(record.id):
            await run.cancel()

    def _stream(self, record: Record, first: int) -> Response:
        response = StreamingResponse(self._follow(record, first), media_type="text/event-stream")
        response.raw_headers += UNBUFFERED
        return response

    async def _follow(self, record: Record, at: int) -> AsyncIterator[bytes]:
        """Yield the events from the one numbered `at`, a few at a time, until the last."""
        while at < len(record.events) or not record.done:
            if events := record.events[at : at + 256]:
                at += len(events)
                yield b"".join(events)
            else:
                await self._running[record.id].change()


def _whole(record: Record) -> Response:
    return Response(record.response, media_type=JSON)
