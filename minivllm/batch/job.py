"""Run the rows that have no result yet."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from minivllm.api.checks import Json, json_text
from minivllm.api.dialects.base import Endpoint, ModelEndpoint
from minivllm.api.endpoints import MODEL_ENDPOINTS, new_request_id
from minivllm.batch.journal import Journal
from minivllm.batch.rows import Row, read_rows, route
from minivllm.errors import MinivllmError, RequestError
from minivllm.settings import NamedSettings
from minivllm.wire.messages import Request

if TYPE_CHECKING:
    from minivllm.local_ring import LocalRing

Report = Callable[[int, RequestError | None], None]  # told of each line as it ends


class Job:
    def __init__(
        self, source: Path, journal: Journal, settings: NamedSettings, defaults: Json
    ) -> None:
        """Checks that the results so far were made from these rows, in this way."""
        self._source, self._journal, self._defaults = source, journal, defaults
        self._names = settings.names_of(settings.model)
        self._how = [settings.model, settings.revision, defaults]
        self._open: dict[str, tuple[Json, ModelEndpoint]] = {}
        self.total, unmatched = 0, dict(journal.done)
        for row in read_rows(source):
            self.total += 1
            if row.line in unmatched and unmatched[row.line] == row.digest(self._how):
                del unmatched[row.line]
        if unmatched:
            raise MinivllmError(
                f"the output has a result for line {min(unmatched)} of {source}, but that line, "
                "the model or the sampling flags have changed since; name another output file"
            )

    def run(self, ring: "LocalRing", report: Report) -> None:
        at_once = 2 * ring.worker.ready.capacity.sequences  # so that a free place is filled at once
        for request, result in ring.gather(self._requests(report), at_once):
            head, endpoint = self._open.pop(request.id)
            head["seed"] = None if request.pooling else request.sampling.seed
            self._finish(
                head, result if isinstance(result, RequestError) else endpoint.reply(result), report
            )

    def _requests(self, report: Report) -> Iterator[Request]:
        for row in read_rows(self._source):
            if row.line not in self._journal.done and (request := self._accept(row, report)):
                yield request

    def _accept(self, row: Row, report: Report) -> Request | None:
        head: Json = {"line": row.line, "custom_id": None, "id": new_request_id()}
        head |= {"digest": row.digest(self._how), "seed": None}
        try:
            content = row.content()
            head["custom_id"] = _custom_id(content)
            path, body = route(content, self._defaults)
            endpoint = MODEL_ENDPOINTS[path](body, head["id"], self._names)
        except RequestError as error:
            self._finish(head, error, report)
            return None
        self._open[head["id"]] = (head, endpoint)
        return endpoint.request

    def _finish(self, head: Json, result: Mapping[str, Any] | RequestError, report: Report) -> None:
        if isinstance(result, RequestError):
            self._journal.write(head | {"response": None} | {**Endpoint.error(result)})
        else:
            response = {"status_code": 200, "request_id": head["id"], "body": result}
            self._journal.write(head | {"response": response, "error": None})
        report(head["line"], result if isinstance(result, RequestError) else None)


def _custom_id(content: Json) -> Any:
    given = content.get("custom_id", content.get("id"))
    try:
        json_text(given)
    except ValueError as error:
        raise RequestError(f"custom_id: {error}", "invalid_value", "custom_id") from None
    return given
