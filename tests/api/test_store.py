import pytest

from minivllm.api.dialects.responses.store import History, Record, ResponseStore
from minivllm.errors import RequestError


def record(name, done=True):
    return Record(f"resp_{name}", False, outputs={f"msg_{name}_0": b"x" * 1000}, done=done)


def test_a_response_and_its_items_are_private_to_their_caller():
    store = ResponseStore()
    mine, theirs = History(store, "me"), History(store, "them")
    mine.save(record("a"))
    for way, name in (("get", "resp_a"), ("conversation", "resp_a"), ("item", "msg_a_0")):
        assert getattr(mine, way)(name)
        with pytest.raises(RequestError, match="not found"):
            getattr(theirs, way)(name)


def test_the_least_recently_used_that_has_ended_gives_way():
    history = History(store := ResponseStore(3 * record("a").size()), "me")
    for each in (record("a", done=False), record("b"), record("c")):
        history.save(each)
    history.get("resp_b")
    history.save(record("d"))
    assert [name for name in "abcd" if store.get(("me", f"resp_{name}"))] == ["a", "b", "d"]
