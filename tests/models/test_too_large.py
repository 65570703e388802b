"""A model that cannot fit is refused from its headers, by a stand-in for the hub that counts bytes.

The files are sparse: they have the headers and lengths of large models, and take no room on disk.
"""

import json
import math
import re
import shutil
import struct
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Kind
from huggingface_hub import constants

from minivllm import LLM, ModelError
from minivllm.loader import prepare as preparing
from minivllm.loader.budget import Budget, local_budget
from minivllm.loader.prepare import fetch_here, prepare
from minivllm.loader.sizes import decode_bytes, weight_bytes
from minivllm.settings import EngineSettings
from minivllm.utils import host
from tests.support import gguf_files, tiny
from tests.support.engine import oracle
from tests.support.server import Server

GB = 1 << 30
EXPERTS = (64, 8192, 8192)  # 4 Gi weights: 8 GB at 16 bits, 4.25 at 8, and 2.25 at 4
STACK = "model.layers.{}.mlp.experts.down_proj"


class Downloading(Exception):
    """The model was let through, and the download of its weights was about to begin."""


class Handler(BaseHTTPRequestHandler):
    """Serves each folder under `root` as a/NAME on the hub, and at /files/NAME."""

    def do_GET(self):
        site = self.server
        if api := re.match(r"/api/models/a/(\w+)", self.path):
            files = (path for path in (site.root / api[1]).rglob("*.*"))
            listing = [
                {"rfilename": str(p.relative_to(site.root / api[1])), "size": p.stat().st_size}
                for p in files
            ]
            return self.reply(200, json.dumps({"id": api[1], "siblings": listing}).encode())
        path = site.root / re.sub(r"^/(a|files)/|resolve/\w+/", "", self.path)
        if not path.is_file():
            return self.reply(404, **{"X-Error-Code": "EntryNotFound"})
        size = path.stat().st_size
        headers = {"ETag": f'"{zlib.crc32(bytes(path))}"', "X-Repo-Commit": "a" * 40}
        if self.command == "HEAD":
            return self.reply(200, **headers, **{"Content-Length": size})
        wanted = re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", ""))
        count = min(size, int(wanted[1]) + 1) if wanted else size
        site.asked.append(count)
        if count > 1 << 25 or (wanted and not site.ranges):
            return self.reply(416)
        with path.open("rb") as file:
            self.reply(206 if wanted else 200, file.read(count), **headers)

    do_HEAD = do_GET

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def site(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.root, server.asked, server.ranges = tmp_path, [], True
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(params=["a/{name}", "{url}/files/{name}", "{root}/{name}"])
def place(request, site):
    return lambda name: request.param.format(name=name, url=site.url, root=site.root)


@pytest.fixture
def publish(site, tiny_llama):
    def publish(name, *shards, base=tiny_llama):
        """Each shard has the shapes of bf16 tensors, by their names."""
        folder = shutil.copytree(base, site.root / name, ignore=lambda *_: ["model.safetensors"])
        tiny.edit_json(folder / "config.json", dtype="bfloat16")
        names = [f"part-{number}.safetensors" for number in range(len(shards))]
        if len(shards) == 1:
            names = ["model.safetensors"]
        else:
            places = {key: file for file, shard in zip(names, shards, strict=True) for key in shard}
            (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
        for file, shapes in zip(names, shards, strict=True):
            sparse_safetensors(folder / file, shapes)
        return folder

    return publish


@pytest.fixture
def verdict(site, state_dir, monkeypatch):
    """Return the refusal, or None if the model is let through."""

    def stop(*_):
        raise Downloading

    def verdict(model, gigabytes, draft=None, on_gpu=False, **settings):
        budget = Budget(int(gigabytes * GB), EngineSettings(**settings), on_gpu)
        site.asked.clear()
        with pytest.raises((ModelError, Downloading)) as caught:
            prepare(1, model, None, state_dir, draft, budget)
        assert sum(site.asked) < 6 << 20
        return None if caught.type is Downloading else str(caught.value)

    monkeypatch.setattr(preparing, "fetch_weights", stop)
    monkeypatch.setattr(preparing, "fetch_checkpoint", stop)
    return verdict


def sparse_safetensors(path, shapes):
    header, at = {"__metadata__": {"padding": " " * 5000}}, 0
    for name, shape in shapes.items():
        offsets = [at, at := at + 2 * math.prod(shape)]
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + at)


def sparse_gguf(path, kind, stacks=2, tokens=10):
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list([f"token{number}" for number in range(tokens)])
    weights, block = gguf.GGML_QUANT_SIZES[kind]
    size = math.prod(EXPERTS) // weights * block
    for layer in range(stacks):
        name = f"blk.{layer}.ffn_down_exps.weight"
        writer.add_tensor_info(name, EXPERTS, np.dtype(np.float32), size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("ab") as file:
        file.truncate(file.tell() + 32 + stacks * size)


def stacks(count):
    return [{STACK.format(layer): EXPERTS} for layer in range(count)]


def test_safetensors_with_the_widest_precision_that_fits(publish, place, verdict):
    publish("big", *stacks(2))
    assert verdict(place("big"), 12) == (
        f"{place('big')} is too large: its weights take about 16.0 GB at precision = auto, and "
        "this machine has 12.0 GB of memory. It would fit with precision = int8, at about 8.5 GB"
    )
    assert verdict(place("big"), 9).endswith("precision = int4, at about 4.5 GB")
    assert verdict(place("big"), 4).endswith("No precision would fit; use a smaller model")
    assert "32.0 GB at precision = fp32" in verdict(place("big"), 20, precision="fp32")
    assert verdict(place("big"), 17) is None
    assert verdict(place("big"), 5, precision="int4") is None


def test_dtype_is_counted_for_floats_and_not_for_codes(publish, ladder, verdict):
    publish("big", *stacks(2))
    assert verdict("a/big", 20, dtype="fp32").endswith(
        "32.0 GB at dtype = fp32, and this machine has 20.0 GB of memory. "
        "It would fit with precision = auto and dtype = auto, at about 16.0 GB"
    )
    assert verdict("a/ladder:Q4_K", 5, dtype="fp32") is None


def test_only_the_text_model_counts(publish, place, verdict):
    text = {"model.language_model.layers.0.mlp.experts.down_proj": EXPERTS}
    publish("eyes", text | {"model.visual.fc.weight": EXPERTS, "mtp.fc.weight": EXPERTS})
    assert verdict(place("eyes"), 9) is None
    assert "about 8.0 GB" in verdict(place("eyes"), 7)


def test_a_draft_is_counted_before_either_is_downloaded(publish, site, verdict):
    publish("big", *stacks(2))
    sparse_gguf(site.root / "draft" / "d-Q8_0.gguf", Kind.Q8_0, stacks=1)
    assert verdict("a/big", 21, draft="a/draft:Q8_0") is None
    refusal = verdict("a/big", 19, draft="a/draft:Q8_0")
    assert "with draft_model take about 20.2 GB" in refusal
    assert "precision = auto and without draft_model" in refusal  # int8 would round the draft again
    assert "with speculation = self take about 20.5 GB" in verdict("a/big", 19, speculation="self")


def test_transformers_layers_widen_on_a_cpu_and_cannot_round(publish, site, verdict, tmp_path):
    publish("neox", *stacks(1), base=tiny.build(tmp_path / "small", "gpt_neox"))
    assert verdict("a/neox", 12).endswith("precision = bf16, at about 8.0 GB")
    assert verdict("a/neox", 12, on_gpu=True) is None
    assert "the GPU has 7.0 GB of memory. No precision" in verdict("a/neox", 7, on_gpu=True)


@pytest.fixture
def ladder(site):
    folder = site.root / "ladder"
    for kind in (Kind.F16, Kind.Q6_K, Kind.Q4_K, Kind.Q2_K):
        sparse_gguf(folder / f"m-{kind.name}.gguf", kind, tokens=9000 if kind == Kind.Q6_K else 10)
    for part in (1, 2):
        sparse_gguf(folder / "Q8_0" / f"m-Q8_0-0000{part}-of-00002.gguf", Kind.Q8_0, stacks=1)
    sparse_gguf(folder / "another-Q4_0.gguf", Kind.Q4_0, stacks=1)


def test_gguf_on_the_hub_with_the_file_that_fits(ladder, verdict):
    refusal = verdict("a/ladder:Q8_0", 8)
    assert "about 8.5 GB" in refusal
    assert refusal.endswith("model = a/ladder:m-Q6_K.gguf, at about 6.6 GB")
    assert verdict("a/ladder:Q8_0", 6).endswith("a/ladder:m-Q4_K.gguf, at about 4.5 GB")
    assert "No precision or GGUF file would fit" in verdict("a/ladder:Q8_0", 4)
    assert "about 8.2 GB" in verdict("a/ladder:Q2_K", 6)  # the file has 2.6, and is held at 8 bits
    assert verdict("a/ladder:F16", 12).endswith("precision = int8, at about 8.5 GB")
    assert verdict("a/ladder:F16", 5, precision="int4") is None
    assert verdict("a/ladder:Q4_K", 5) is None
    assert "with precision = auto" in verdict("a/ladder:Q4_K", 6, precision="fp16")


def test_gguf_at_a_url_and_in_a_folder(ladder, site, verdict):
    assert "but a Q4_K_M file of it would" in verdict(f"{site.url}/files/ladder/m-Q6_K.gguf", 6)
    folder = site.root / "ladder"
    assert f"model = {folder}/m-Q4_K.gguf" in verdict(f"{folder}/m-Q6_K.gguf", 6)


def test_where_no_header_comes_the_length_serves(ladder, publish, site, verdict):
    site.ranges = False
    publish("big", *stacks(2))
    for name in ("a/big", f"{site.url}/files/big"):
        assert verdict(name, 12).endswith("precision = int8, at about 8.5 GB")
        assert verdict(name, 5, precision="int4") is None
    assert "about 6.6 GB" in verdict(f"{site.url}/files/ladder/m-Q6_K.gguf", 6)


def test_where_nothing_is_known_it_is_refused_after_the_download(site, tiny_llama, state_dir):
    site.ranges = False
    tiny.edit_json(shutil.copytree(tiny_llama, site.root / "m") / "config.json", text_config=None)
    with pytest.raises(ModelError, match="is too large"):
        prepare(1, "a/m", None, state_dir, budget=Budget(1000, EngineSettings()))


def test_a_ray_node_checks_its_own_memory(site, tiny_llama, tmp_path, monkeypatch):
    shutil.copytree(tiny_llama, site.root / "m")
    theirs = prepare(1, "a/m", None, tmp_path / "state")
    shutil.rmtree(tmp_path / "hub")
    with pytest.raises(ModelError, match="a/m is too large"):
        fetch_here(theirs, tmp_path / "state", Budget(1000, EngineSettings()))
    assert not list((tmp_path / "hub").rglob("*.safetensors"))


def test_the_python_api_and_the_server_refuse(publish):
    folder = publish("huge", {STACK.format(0): (1 << 14, 1 << 14, 1 << 14)})
    with pytest.raises(ModelError, match=r"about 8192\.0 GB .* No precision would fit"):
        LLM(folder, device="cpu")
    with Server("--model", str(folder), "--device", "cpu") as server:
        assert server.process.wait(60) != 0
        assert "is too large" in server.log() and "Traceback" not in server.log()


@pytest.mark.parametrize(("output", "memory"), [("8192\n24576", 24 * GB), ("[N/A]", None)])
def test_a_gpu_has_the_memory_that_nvidia_smi_gives(output, memory, tmp_path, monkeypatch):
    (program := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{output}'")
    program.chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    budget = local_budget(EngineSettings(device="cuda"))
    assert (budget and budget.memory) == memory
    assert local_budget(EngineSettings(device="cpu")).memory == host.total_memory()


@pytest.mark.parametrize("as_gguf", [False, True])
def test_the_sizes_of_a_mixture(as_gguf, tmp_path, state_dir):
    path = tiny.build(tmp_path, "granitemoe", torch.bfloat16, **gguf_files.WIDE)
    model = oracle(path)
    if as_gguf:
        gguf_files.convert(path, path := tmp_path / "m.gguf", {"": Kind.BF16})
    manifest = prepare(1, str(path), None, state_dir)
    total = model.num_parameters()
    experts = sum(weight.numel() for weight in model.parameters() if weight.ndim == 3)
    idle = experts * (1 - model.config.num_experts_per_tok / model.config.num_local_experts)
    assert weight_bytes(manifest, "auto") == pytest.approx(2 * total, rel=0.01)
    assert decode_bytes(manifest, "fp32") == pytest.approx(4 * (total - idle), rel=0.01)
    assert weight_bytes(manifest, "auto", "fp32") == pytest.approx(4 * total, rel=0.01)


def test_a_draft_costs_its_share_of_what_a_token_reads(tmp_path):
    mixture = tiny.build(tmp_path / "mixture", "granitemoe", torch.bfloat16)
    dense = tiny.build(tmp_path / "dense")
    worker = LLM(mixture, draft_model=str(dense), dtype="bf16")._ring.worker
    read = [decode_bytes(each, "bf16") for each in (worker.manifest.draft, worker.manifest)]
    assert worker._draft_cost(worker.manifest).cost == pytest.approx(read[0] / read[1])
