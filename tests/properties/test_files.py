"""A damaged file of any of our formats gives what was written, or an error that says so."""

import contextlib
import io
import zlib
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import msgpack
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from minivllm import cli
from minivllm.errors import ModelError, RequestError
from minivllm.loader.formats.gguf import checkpoint
from minivllm.loader.formats.gguf.header import read_header
from minivllm.loader.prepare import prepare
from minivllm.tap.recording import read_recording
from minivllm.wire import messages as m
from minivllm.worker.disk.cache import DiskCache
from minivllm.worker.disk.folder import BlockFolder
from minivllm.worker.snapshots import file_format
from minivllm.worker.snapshots.file_format import Header
from minivllm.worker.snapshots.store import FolderStore
from minivllm.worker.snapshots.transfer import Snapshots
from tests.support import gguf_files
from tests.support.mutation import EDGES, QUICK, bounded, damaged, edited

pytestmark = pytest.mark.usefixtures("no_logs")
HEADER = Header("m", "f", "fp32", "n", 2, 8, [4])
BLOCKS = {bytes(24): b"12345678", m.make_block_key(bytes(24), 1): b"abcd"}
RECORDING = Path(__file__).parents[1] / "samples/tap-v2.tap"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged")


def snapshot(header=HEADER):
    blocks = b"".join(file_format.encode_block(*each) for each in BLOCKS.items())
    return file_format.encode_header(header) + blocks + file_format.encode_footer(len(BLOCKS))


def with_odd_header(fields):
    """Its checksum is right, as in a file that another program wrote."""
    text = file_format.json.dumps(fields).encode()
    start = b"minivllm-kv 2\n" + len(text).to_bytes(4, "little") + text
    rest = snapshot()[len(file_format.encode_header(HEADER)) :]
    return start + zlib.crc32(text).to_bytes(4, "little") + rest


@QUICK
@given(damaged(snapshot()) | edited(asdict(HEADER)).map(with_odd_header))
def test_a_snapshot(folder, data):
    (folder / "snapshots").mkdir(exist_ok=True)
    (folder / "snapshots/a.kv").write_bytes(data)
    with bounded():
        try:
            assert Snapshots(FolderStore(folder), HEADER, None, 9).check("a")[0] == list(BLOCKS)
        except RequestError as error:
            assert error.code in ("snapshot_damaged", "snapshot_mismatch")


@QUICK
@given(st.data())
def test_a_file_of_the_disk_cache(folder, data):
    pool = torch.arange(16, dtype=torch.uint8).view(2, 8)
    files = BlockFolder(folder / "cache", 1 << 20)
    cache = DiskCache("w", files, HEADER, lambda _: [SimpleNamespace(block=pool.__getitem__)])
    name = (0, bytes(16))
    cache.store(m.DiskStore([name], [(name, bytes(24), 0)]))
    [path] = files.path.glob("*.kv")
    path.write_bytes(data.draw(damaged(path.read_bytes())))
    with bounded():
        failed = cache.load(m.DiskLoad([(name, bytes(24), 1)])).failed
    assert pool[1].tolist() == list(range(8, 16) if failed else range(8))
    assert path.exists() != bool(failed)


@st.composite
def odd_recordings(draw):
    """One message is changed, with its checksum made right."""
    header, *records = msgpack.Unpacker(io.BytesIO(RECORDING.read_bytes()))
    record = records[draw(st.integers(0, len(records) - 1))]
    with contextlib.suppress(ValueError, OverflowError):  # msgpack cannot write every value
        record[5] = (
            draw(damaged(record[5]))
            if draw(st.booleans())
            else msgpack.packb(draw(edited(msgpack.unpackb(record[5]))))
        )
    record[6] = zlib.crc32(record[5])
    return b"".join(map(msgpack.packb, [header, *records]))


@pytest.mark.parametrize("view", ["--all", "--json", "--timeline", "--summary"])
@QUICK
@given(data=damaged(RECORDING.read_bytes()) | odd_recordings())
def test_a_recording(folder, view, data):
    (path := folder / "a.tap").write_bytes(data)
    errors = io.StringIO()
    with bounded(), contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(errors):
        code = cli.main(["tap", f"--read={path}", view])
    assert code == 0 or str(path) in errors.getvalue()


def test_the_sound_recording_has_messages():
    assert list(read_recording(RECORDING))


@pytest.fixture(scope="module")
def gguf(tiny_llama, folder):
    gguf_files.convert(tiny_llama, path := folder / "sound.gguf")
    return path, read_header(path, vocabulary=True)


def assert_described_or_refused(path):
    with bounded():
        try:
            assert prepare(1, str(path), None, path.parent / "state").vocab_size > 0
        except ModelError as error:
            assert path.name in str(error) and len(str(error)) < 2000


@QUICK
@given(st.data())
def test_the_bytes_of_a_gguf_header(gguf, folder, data):
    sound, header = gguf
    within = data.draw(st.sampled_from([1000, header.tensors[0].offset]))
    (path := folder / "a.gguf").write_bytes(data.draw(damaged(sound.read_bytes(), within)))
    assert_described_or_refused(path)


@QUICK
@given(st.data())
def test_the_values_of_gguf_metadata(gguf, data):
    path, header = gguf
    scalars = st.sampled_from([*EDGES[:9], 0.5, float("nan"), float("inf"), True, "", "a", "yarn"])
    values = scalars | scalars.map(lambda each: [each] * 2) | st.just([])
    more = ["rope.scaling.type", "rope.scaling.factor", "expert_count", "attention.sliding_window"]
    keys = st.sampled_from([*header.metadata, *(f"llama.{each}" for each in more)])
    odd = header._replace(
        metadata=header.metadata | data.draw(st.dictionaries(keys, values, max_size=3))
    )
    odd = odd._replace(digest=repr(odd.metadata))
    with mock.patch.object(checkpoint, "read_header", return_value=odd):
        assert_described_or_refused(path)


def test_a_vocabulary_that_can_encode_nothing_is_refused(gguf):
    path, header = gguf
    metadata = header.metadata | {"tokenizer.ggml.tokens": ["", ""]}
    odd = header._replace(metadata=metadata, digest="no tokens")
    with (
        mock.patch.object(checkpoint, "read_header", return_value=odd),
        pytest.raises(ModelError, match=r"the tokenizer of .* is not usable"),
    ):
        prepare(1, str(path), None, path.parent / "state")
