"""Run the rows that have no result yet."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from minivllm.api.checks import Json, invalid, json_text
from minivllm.api.dialects.base import Endpoint, ModelEndpoint
from minivllm.api.endpoints import MODEL_ENDPOINTS, new_request_id
from minivllm.api.served import Catalog, Served
from minivllm.batch.journal import Journal, encode_record
from minivllm.batch.rows import Row, read_rows, route
from minivllm.errors import MinivllmError, RequestError, internal_error
from minivllm.settings import NamedSettings
from minivllm.utils.logs import log
from minivllm.wire.messages import Request

if TYPE_CHECKING:
    from minivllm.local_ring import LocalRing


class BatchRunner:
    def __init__(
        self, source: Path, journal: Journal, settings: NamedSettings, defaults: Json
    ) -> None:
        """Check that the results so far came from these rows, this model and these defaults."""
        self._source = source
        self._journal = journal
        self._defaults = defaults
        served = Served(settings.names_of(settings.model))
        self._catalog = Catalog(served.with_adapters(settings.adapters))
        self._options: list[Any] = [settings.model, settings.revision, defaults]
        self._options += sorted(f"{name}={path}" for name, path in settings.adapters.items())
        self._open: dict[str, tuple[Json, ModelEndpoint]] = {}  # by request id
        self.total = 0
        unmatched = dict(journal.done)
        for row in read_rows(source):
            self.total += 1
            if row.line in unmatched and unmatched[row.line] == row.digest(self._options):
                del unmatched[row.line]
        if unmatched:
            raise MinivllmError(
                f"the output has a result for line {min(unmatched)} of {source}, but that line, "
                "the model or the sampling flags have changed since; name another output file"
            )

    def run(self, ring: "LocalRing", report: Callable[[int, RequestError | None], None]) -> None:
        """Write each row's result as it ends, and then report its line number and its error."""
        at_once = 2 * ring.worker.ready.capacity.sequences  # so that a free slot is filled at once
        for request, result in ring.gather(self._requests(report), at_once):
            record, endpoint = self._open.pop(request.id)
            try:
                record["seed"] = None if request.pooling else request.sampling.seed
                if isinstance(result, RequestError):
                    raise endpoint.in_own_terms(result)
                body = endpoint.reply(result)
                reply = {"status_code": 200, "request_id": request.id, "body": body}
                line = encode_record(record | {"response": reply, "error": None})
            except Exception as error:
                report(record["line"], self._fail(record, error))
            else:
                self._journal.write(line)
                report(record["line"], None)

    def _requests(self, report: Callable[[int, RequestError], None]) -> Iterator[Request]:
        for row in read_rows(self._source):
            if row.line in self._journal.done:
                continue
            record: Json = {"line": row.line, "custom_id": None, "id": new_request_id()}
            record |= {"digest": row.digest(self._options), "seed": None}
            try:
                request = self._accept(row, record)
            except Exception as error:
                report(row.line, self._fail(record, error))
            else:
                yield request

    def _accept(self, row: Row, record: Json) -> Request:
        content = row.content()
        record["custom_id"] = _custom_id(content)
        path, body = route(content, self._defaults)
        endpoint = MODEL_ENDPOINTS[path](body, record["id"], self._catalog)
        if endpoint.answer is not None:
            raise invalid("body", "it gives the model nothing to do")
        self._open[record["id"]] = (record, endpoint)
        return endpoint.request

    def _fail(self, record: Json, error: Exception) -> RequestError:
        """Write a row's error. A bug fails its row alone, with status 500."""
        if not isinstance(error, RequestError):
            log.error("unexpected error", line=record["line"], exc_info=error)
            error = internal_error()
        self._journal.write(encode_record(record | {"response": None, **Endpoint.error(error)}))
        return error


def _custom_id(content: Json) -> Any:
    given = content.get("custom_id", content.get("id"))
    try:
        json_text(given)
    except ValueError as error:
        raise invalid("custom_id", str(error)) from None
    return given
