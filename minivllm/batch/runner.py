"""Run rows through the model, and write each one's record to the journal."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from minivllm.api.checks import Json, invalid, json_text
from minivllm.api.dialects.base import Endpoint, ModelEndpoint
from minivllm.api.endpoints import MODEL_ENDPOINTS, new_request_id
from minivllm.api.results import Choice
from minivllm.api.served import Catalog, Served
from minivllm.batch.journal import Journal, encode_record
from minivllm.batch.plan import JobOptions
from minivllm.batch.rows import Row, route
from minivllm.errors import RequestError, internal_error
from minivllm.utils.logs import log
from minivllm.wire.messages import Request

if TYPE_CHECKING:
    from minivllm.local_ring import LocalRing

Report = Callable[[Row, RequestError | None, bool], None]  # a row, its error, and if it was cut


class BatchRunner:
    def __init__(self, journal: Journal, options: JobOptions, mark_free_text: bool) -> None:
        """With `mark_free_text`, a reply with no schema counts as cut too, if it ends by length."""
        self._journal = journal
        self._options = options
        self._mark_free_text = mark_free_text
        settings = options.settings
        served = Served(settings.names_of(settings.model))
        self._catalog = Catalog(served.with_adapters(settings.adapters))
        self._open: dict[str, tuple[Row, Json, ModelEndpoint]] = {}  # by request id

    def run(self, ring: "LocalRing", rows: Iterable[tuple[Row, str]], report: Report) -> None:
        """Write each row's record as it ends, and then report it."""
        at_once = 2 * ring.worker.ready.capacity.sequences  # so that a free slot is filled at once
        for request, result in ring.gather(self._requests(rows, report), at_once):
            row, record, endpoint = self._open.pop(request.id)
            try:
                record["seed"] = None if request.pooling else request.sampling.seed
                if isinstance(result, RequestError):
                    raise endpoint.in_own_terms(result)
                cut = any(self._is_cut(request, choice) for choice in result)
                body = endpoint.reply(result)
                reply = {"status_code": 200, "request_id": request.id, "body": body}
                line = encode_record(record | {"cut": cut, "response": reply, "error": None})
            except Exception as error:
                report(row, self._fail(record, error), False)
            else:
                self._journal.write(line)
                report(row, None, cut)

    def _requests(self, rows: Iterable[tuple[Row, str]], report: Report) -> Iterator[Request]:
        for row, digest in rows:
            record: Json = {"line": row.line, "custom_id": None, "id": new_request_id()}
            record |= {"digest": digest, "seed": None}
            record |= {"settings": self._options.noted, "cut": False}
            try:
                request = self._accept(row, record)
            except Exception as error:
                report(row, self._fail(record, error), False)
            else:
                yield request

    def _accept(self, row: Row, record: Json) -> Request:
        content = row.content()
        record["custom_id"] = _custom_id(content)
        path, body = route(content, self._options.defaults)
        endpoint = MODEL_ENDPOINTS[path](body, record["id"], self._catalog)
        if endpoint.answer is not None:
            raise invalid("body", "it gives the model nothing to do")
        self._open[record["id"]] = (row, record, endpoint)
        return endpoint.request

    def _is_cut(self, request: Request, choice: Choice) -> bool:
        """Tell whether a limit ended the reply before it had the form that was asked for."""
        reason = choice.finish.reason
        if request.schema and request.schema.syntax == "json" and not choice.calls:
            return reason in ("length", "stop_sequence") and not _is_closed_json(choice.text)
        return reason == "length" and bool(request.schema or choice.calls or self._mark_free_text)

    def _fail(self, record: Json, error: Exception) -> RequestError:
        """Write a row's error. A bug fails its row alone, with status 500."""
        if not isinstance(error, RequestError):
            log.error("unexpected error", line=record["line"], exc_info=error)
            error = internal_error()
        self._journal.write(encode_record(record | {"response": None, **Endpoint.error(error)}))
        return error


def _is_closed_json(text: str) -> bool:
    try:
        return type(json.loads(text)) not in (int, float)  # a number may have had more digits
    except (ValueError, RecursionError):
        return False


def _custom_id(content: Json) -> Any:
    given = content.get("custom_id", content.get("id"))
    try:
        json_text(given)
    except ValueError as error:
        raise invalid("custom_id", str(error)) from None
    return given
