"""Stored responses: in memory, bounded in bytes, and each private to its caller."""

import threading
from collections import OrderedDict
from dataclasses import dataclass, field

from minivllm.errors import RequestError

STORE_BYTES = 256 << 20
ENTRY_BYTES = 150  # what keeping an item or an event costs, apart from its JSON


@dataclass(eq=False)
class Record:
    """A response, as JSON. It has its whole conversation, and so outlives those before it."""

    id: str
    background: bool
    inputs: dict[str, bytes] = field(default_factory=dict)  # items by id, in order
    outputs: dict[str, bytes] = field(default_factory=dict)
    response: bytes = b""
    events: list[bytes] = field(default_factory=list)  # by sequence number, if in the background
    done: bool = False
    deleted: bool = False

    def size(self) -> int:
        entries = [self.response, *self.inputs.values(), *self.outputs.values(), *self.events]
        return sum(map(len, entries)) + ENTRY_BYTES * len(entries)

    def item_id(self, prefix: str, place: int | str) -> str:
        """Make an id that names its response too, so that no index of items is needed."""
        return f"{prefix}_{self.id.removeprefix('resp_')}_{place}"


Key = tuple[str, str]  # the caller, and the response's id


class ResponseStore:
    """Forgets the least recently used of the responses that have ended."""

    def __init__(self, capacity: int = STORE_BYTES) -> None:
        self._room = capacity
        self._records: OrderedDict[Key, tuple[Record, int]] = OrderedDict()
        self._lock = threading.RLock()  # a large reply is written, and so stored, on a thread

    def get(self, key: Key) -> Record | None:
        with self._lock:
            if key not in self._records:
                return None
            self._records.move_to_end(key)
            return self._records[key][0]

    def put(self, key: Key, record: Record) -> None:
        with self._lock:
            self.remove(key)
            self._records[key] = (record, size := record.size())
            self._room -= size
            while self._room < 0:
                ended = (key for key, (each, _) in self._records.items() if each.done)
                if (oldest := next(ended, None)) is None:
                    break
                self.remove(oldest)

    def remove(self, key: Key) -> None:
        with self._lock:
            if found := self._records.pop(key, None):
                self._room += found[1]


@dataclass(frozen=True)
class History:
    """One caller's part of the store."""

    store: ResponseStore
    caller: str

    def save(self, record: Record) -> None:
        if not record.deleted:
            self.store.put((self.caller, record.id), record)

    def delete(self, record: Record) -> None:
        record.deleted = True
        self.store.remove((self.caller, record.id))

    def get(self, response_id: str) -> Record:
        if record := self.store.get((self.caller, response_id)):
            return record
        raise _missing("response", response_id, "not_found", None, 404)

    def conversation(self, response_id: str) -> dict[str, bytes]:
        """Return the items that a response hands on to the next."""
        param = "previous_response_id"
        if not (record := self.store.get((self.caller, response_id))):
            raise _missing("response", response_id, "previous_response_not_found", param, 400)
        if not record.done:
            raise RequestError(f"{param}: that response has not ended", "invalid_value", param)
        return record.inputs | record.outputs

    def item(self, item_id: str) -> bytes:
        response_id = "resp_" + item_id.partition("_")[2].partition("_")[0]
        record = self.store.get((self.caller, response_id))
        if item := record and (record.outputs.get(item_id) or record.inputs.get(item_id)):
            return item
        raise _missing("item", item_id, "not_found", "input", 404)


def _missing(what: str, given: str, code: str, param: str | None, status: int) -> RequestError:
    cause = "it was never stored, was deleted, or gave way to newer ones"
    return RequestError(f"the {what} {given[:100]!r} was not found: {cause}", code, param, status)
