"""Downloads, from a stand-in for the hub on loopback."""

import hashlib
import json
import logging
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import structlog
from huggingface_hub import constants

from minivllm import LLM, ModelError
from minivllm.loader.formats.gguf.naming import choose_file, split_name
from minivllm.loader.prepare import fetch_here, prepare
from minivllm.loader.sources import open_source, transfer
from tests.support import gguf_files, tiny
from tests.support.engine import greedy

COMMITS = {"main": "a" * 40, "old": "b" * 40}
TOKEN = "hf_secret0123456789"
WEIGHTS = "model.safetensors"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        site = self.server
        site.authorizations.add(self.headers.get("Authorization"))
        if "/moved/" in self.path:
            return self.reply(302, {"Location": self.path.replace("/moved/", "/files/")})
        if self.path.startswith("http://"):  # it is asked as a proxy
            return self.reply(200, body=b"proxied")
        if site.down:
            return self.reply(503)
        if site.limits:
            return self.reply(429, site.limits.pop())
        api = re.match(r"/api/models/([^/]+/[^/?]+)(?:/revision/(\w+))?", self.path)
        file = re.match(r"/([^/]+/[^/]+)/resolve/(\w+)/(.+)", self.path)
        repo, revision, *name = (
            (api or file).groups() if api or file else ("a/tiny", "", self.path[7:])
        )
        commit = COMMITS.get(revision or "main", revision)
        if repo != "a/tiny":
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        if commit not in site.folders:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        folder = site.folders[commit]
        if api:
            siblings = [{"rfilename": str(p.relative_to(folder))} for p in folder.rglob("*.*")]
            return self.reply(
                200, body=json.dumps({"id": repo, "sha": commit, "siblings": siblings}).encode()
            )
        if site.gated and self.headers.get("Authorization") != f"Bearer {site.gated}":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        self.send_file(folder / name[0], commit)

    do_HEAD = do_GET

    def send_file(self, path, commit):
        if not path.exists() and self.server.page:
            return self.reply(200, body=self.server.page)
        if not path.exists():
            return self.reply(404, {"X-Error-Code": "EntryNotFound"})
        body, site = path.read_bytes(), self.server
        git_hash = hashlib.sha1 if len(commit) == 40 else hashlib.sha256
        digest = git_hash(b"blob %d\0" % len(body) + body)
        if path.suffix == ".safetensors":
            digest = hashlib.sha256(body)
        headers = {"ETag": f'"{digest.hexdigest()}"', "X-Repo-Commit": commit}
        if wanted := re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", "")):
            return self.reply(206, headers, body[: int(wanted[1]) + 1])
        status = 200
        rest = re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", ""))
        if rest and site.resumes and self.headers["If-Range"] == headers["ETag"]:
            site.starts.append(start := int(rest[1]))
            headers["Content-Range"] = f"bytes {start}-{len(body) - 1}/{len(body)}"
            status, body = 206, body[start:]
        if self.command == "GET":
            site.fetched.append(path.name)
            fault = site.faults.pop(0) if path.name == WEIGHTS and site.faults else None
            if fault == "busy":
                return self.reply(503)
            if fault == "cut":
                return self.reply(status, headers | {"Content-Length": len(body)}, body[:100])
            if fault == "corrupt":
                body = body[:-1] + bytes([body[-1] ^ 1])
        self.reply(status, headers, body)

    def reply(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def site(tiny_llama, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny_llama, tmp_path / "published")
    for extra in ("pytorch_model.bin", "README.md", "model.onnx"):
        (folder / extra).write_text("not needed")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.folders, server.url = {COMMITS["main"]: folder}, f"http://127.0.0.1:{server.server_port}"
    server.fetched, server.faults, server.authorizations = [], [], set()
    server.down = server.gated = server.page = server.resumes = False
    server.limits, server.starts = [], []
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("MINIVLLM_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(transfer, "PAUSES", (0, 0))
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(scope="module")
def expected(tiny_llama):
    return tokens(tiny_llama)


def tokens(model, **settings):
    return LLM(model, backend="reference", **settings).generate("My dog", greedy(6))[0].token_ids


@pytest.fixture(params=["hub", "url"])
def model(request, site):
    return "a/tiny" if request.param == "hub" else f"{site.url}/files/"


def test_only_needed_files_come_once_with_progress_and_then_it_starts_offline(
    site, model, expected
):
    structlog.reset_defaults()
    with structlog.testing.capture_logs() as logs:
        assert tokens(model) == expected
    structlog.reset_defaults()
    assert any(entry["event"] == "downloading" and WEIGHTS in entry["file"] for entry in logs)
    assert tokens(model) == expected
    site.shutdown()
    site.server_close()
    assert tokens(model) == expected
    needed = [
        "config.json",
        "generation_config.json",
        WEIGHTS,
        "tokenizer.json",
        "tokenizer_config.json",
    ]
    assert sorted(site.fetched) == needed


def test_shards(site, model, tmp_path, expected):
    folder = tiny.build(tmp_path / "sharded", shard="40KB", max_position_embeddings=8192)
    site.folders[COMMITS["main"]] = folder
    assert tokens(model) == expected
    assert sum(name.endswith(".safetensors") for name in site.fetched) > 2


def test_a_url_download_is_retried_and_gets_no_token(site, expected):
    site.faults += ["busy", "cut"]
    assert tokens(f"{site.url}/files") == expected
    assert site.fetched.count(WEIGHTS) == 3
    assert site.authorizations == {None}


def test_a_url_download_that_is_always_cut_says_where(site, tmp_path):
    site.faults += ["cut"] * 3
    with pytest.raises(ModelError, match=r"it ended after 100 of \d+ bytes"):
        open_source(f"{site.url}/files", None, tmp_path).fetch(WEIGHTS)


def test_a_url_download_resumes_also_in_a_later_run_unless_the_file_changed(site, tmp_path):
    def fetch(state, *faults):
        site.faults += faults
        return open_source(f"{site.url}/files", None, tmp_path / state).fetch(WEIGHTS).read_bytes()

    site.resumes = True
    published = site.folders[COMMITS["main"]] / WEIGHTS
    assert fetch("at once", *["cut"] * 5) == published.read_bytes()
    assert site.starts == [100, 200, 300, 400, 500]
    for state in ("later", "changed"):
        with pytest.raises(ModelError, match="HTTP 503"):
            fetch(state, "cut", "busy", "busy")
    site.starts.clear()
    assert fetch("later") == published.read_bytes() and site.starts == [100]
    published.write_bytes(b"new" * 1000)
    assert fetch("changed") == b"new" * 1000


def test_a_web_page_is_never_taken_for_a_file(site, expected, tmp_path):
    site.page = b"\n<!DOCTYPE html>\n<title>Sign in</title>"
    assert tokens(f"{site.url}/files") == expected
    [config] = (tmp_path / "state/downloads").rglob("config.json")
    config.write_bytes(site.page)  # as an earlier release kept one
    assert tokens(f"{site.url}/files") == expected
    for name in ("other", "other/m.gguf"):
        with pytest.raises(ModelError, match="is a web page"):
            tokens(f"{site.url}/files/{name}")


def test_a_rate_limit_is_waited_out(site, model, tmp_path, monkeypatch):
    pauses = []
    monkeypatch.setattr("tenacity.nap.time.sleep", pauses.append)
    site.limits += [{"Retry-After": "9999"}, {"RateLimit": '"api";r=0;t=55'}]
    assert open_source(model, None, tmp_path).fetch("config.json")
    assert pauses == [56, transfer.LONGEST_PAUSE]


def test_sha_256_commit_ids_and_a_trailing_slash(site, expected, monkeypatch):
    site.folders["c" * 64] = site.folders[COMMITS["main"]]
    monkeypatch.setitem(COMMITS, "main", "c" * 64)
    assert tokens("a/tiny/") == expected
    site.down = True
    assert tokens("a/tiny") == expected


def test_offline_it_is_the_last_version_that_came_whole(site, tmp_path, expected, monkeypatch):
    def offline():
        site.down = True
        found, site.down = tokens("a/tiny"), False
        return found

    assert tokens("a/tiny") == expected
    monkeypatch.setitem(COMMITS, "main", "c" * 40)
    site.folders["c" * 40] = tiny.build(tmp_path / "newer", num_hidden_layers=1)
    site.faults += ["corrupt"] * 6
    with pytest.raises(ModelError, match="its hash is not"):
        tokens("a/tiny")
    assert offline() == expected
    assert tokens("a/tiny") == offline() != expected


@pytest.mark.parametrize(
    ("variables", "proxied"),
    [
        ({}, False),
        ({"http_proxy": "http://{}"}, True),
        ({"http_proxy": "{}"}, True),
        ({"http_proxy": "http://{}", "no_proxy": "127.0.0.1"}, False),
        ({"all_proxy": "socks5://{}"}, False),
    ],
)
def test_a_url_download_follows_redirects_and_obeys_http_proxy(
    site, tmp_path, monkeypatch, variables, proxied
):
    for name, value in ({"http_proxy": "", "no_proxy": ""} | variables).items():
        monkeypatch.setenv(name, value.format(f"127.0.0.1:{site.server_port}"))
    path = open_source(f"{site.url}/moved", None, tmp_path).fetch("README.md")
    assert path.read_text() == ("proxied" if proxied else "not needed")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_chat_template_may_have_a_byte_order_mark(site, tmp_path, encoding):
    folder = site.folders[COMMITS["main"]]
    (folder / "chat_template.jinja").write_text("Café {{ messages[0].content }}", encoding)
    llm = LLM(f"{site.url}/files", backend="reference")
    [reply] = llm.chat([{"role": "user", "content": "dog"}], greedy(6))
    assert (
        reply.token_ids
        == llm.generate([tiny.tokenizer().encode("Café dog", add_special_tokens=False)], greedy(6))[
            0
        ].token_ids
    )


def test_a_server_that_stays_down_is_reported(site, model):
    site.down = True
    with pytest.raises(ModelError, match=r"cannot download .*HTTP 503"):
        tokens(model)


def test_a_corrupt_download_is_fetched_again(site, expected):
    site.faults += ["corrupt"]
    assert tokens("a/tiny") == expected
    assert site.fetched.count(WEIGHTS) == 2


def test_a_file_that_never_has_its_hash_is_refused_and_not_kept(site, tmp_path):
    site.faults += ["corrupt"] * 99
    with pytest.raises(ModelError, match=f"{WEIGHTS}: its hash is not"):
        tokens("a/tiny")
    assert not list((tmp_path / "hub").rglob(WEIGHTS))
    site.down = True
    with pytest.raises(ModelError, match="Only the cache could be searched"):
        tokens("a/tiny")


def test_revision(site, tmp_path, expected):
    site.folders[COMMITS["old"]] = old = tiny.build(tmp_path / "old", num_hidden_layers=1)
    assert tokens("a/tiny", revision="old") == tokens(old) != expected
    with pytest.raises(ModelError, match="has no revision 'absent'"):
        tokens("a/tiny", revision="absent")


def test_the_hubs_own_urls_are_hub_names(site, tmp_path):
    source = open_source("https://huggingface.co/a/tiny/tree/main", None, tmp_path)
    assert source.fetch("config.json").parent.name == COMMITS["main"]


def test_an_unknown_name(site):
    with pytest.raises(ModelError, match="a/absent is not a local folder, and the hub does not"):
        tokens("a/absent")


def test_a_gated_model_says_what_to_do_and_the_token_is_never_shown(site, expected, capfd, caplog):
    caplog.set_level(logging.INFO)
    site.gated = "another token"
    with pytest.raises(ModelError, match=r"is gated\. Accept its terms .* set HF_TOKEN") as caught:
        tokens("a/tiny", log_level="debug")
    site.gated = TOKEN
    assert tokens("a/tiny", log_level="debug") == expected
    assert TOKEN not in str(caught.value) + "".join(capfd.readouterr()) + caplog.text


def test_a_model_that_cannot_run_is_refused_before_its_weights_come(site, model):
    tiny.edit_json(site.folders[COMMITS["main"]] / "config.json", model_type="mamba")
    with pytest.raises(ModelError, match="mamba"):
        tokens(model)
    assert "config.json" in site.fetched and not any("safetensors" in n for n in site.fetched)


def test_another_machine_fetches_the_same_commit_or_refuses(site, model, tmp_path, monkeypatch):
    def as_another_machine(name):
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / name / "hub"))
        return fetch_here(theirs, tmp_path / name)

    theirs = prepare(1, model, None, tmp_path / "state", draft=model)
    weights = Path(theirs.weight_files[0]).read_bytes()
    assert as_another_machine("with the same disk") == theirs
    Path(theirs.tokenizer_file).unlink()
    ours = as_another_machine("second")
    for each in (ours, ours.draft):
        assert each.weight_files[0].startswith(str(tmp_path / "second"))
        assert Path(each.weight_files[0]).read_bytes() == weights
        assert Path(each.tokenizer_file).exists()
    monkeypatch.setitem(COMMITS, "main", "c" * 40)
    site.folders["c" * 40] = tiny.build(tmp_path / "newer", rms_norm_eps=0.1)
    if model.startswith("http"):
        with pytest.raises(ModelError, match="differ from the server's"):
            as_another_machine("third")
    else:
        assert as_another_machine("third").commit == "a" * 40


@pytest.fixture
def gguf_repo(site, tiny_llama, tmp_path):
    """Only the names tell the files apart. As in many real repositories, config.json is there."""
    site.folders[COMMITS["main"]] = folder = tmp_path / "gguf"
    (folder / "Q8_0").mkdir(parents=True)
    shutil.copy(tiny_llama / "config.json", folder)
    gguf_files.convert(tiny_llama, folder / "tiny.Q4_K_M.gguf")
    gguf_files.convert(tiny_llama, folder / "Q8_0" / "tiny-q8_0.gguf", split_max_tensors=12)
    gguf_files.write(folder / "tiny-F16.gguf", "mamba", {}, {})
    gguf_files.write(folder / "mmproj-F16.gguf", "clip", {}, {})
    return folder


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("a/tiny:q4_k_m", ["tiny.Q4_K_M.gguf"]),
        ("a/tiny", ["tiny.Q4_K_M.gguf"]),
        ("a/tiny:Q8_0", ["tiny-q8_0-00001-of-00002.gguf", "tiny-q8_0-00002-of-00002.gguf"]),
        ("{url}/files/tiny.Q4_K_M.gguf", ["tiny.Q4_K_M.gguf"]),
    ],
)
def test_only_the_named_gguf_comes_once_and_then_it_starts_offline(
    site, gguf_repo, name, files, expected
):
    name = name.format(url=site.url)
    assert tokens(name) == tokens(name) == expected
    site.down = True
    assert tokens(name) == expected
    assert site.fetched == files


def test_a_tag_with_no_file_lists_the_choices(site, gguf_repo):
    with pytest.raises(ModelError, match=r"no Q4_K file; the choices are Q8_0, F16, Q4_K_M$"):
        tokens("a/tiny:Q4_K")
    (gguf_repo / "tiny.Q4_K_M.gguf").unlink()
    with pytest.raises(ModelError, match=r"the choices are Q8_0, F16$"):
        tokens("a/tiny")
    assert not site.fetched


@pytest.mark.parametrize("name", ["a/tiny:F16", "{url}/files/tiny-F16.gguf"])
def test_a_gguf_architecture_is_refused_before_the_download(site, gguf_repo, name):
    with pytest.raises(ModelError, match=r"tiny-F16\.gguf has the architecture 'mamba'"):
        tokens(name.format(url=site.url))
    assert not site.fetched


@pytest.mark.parametrize("name", ["a/tiny:Q8_0", "{url}/files/tiny.Q4_K_M.gguf"])
def test_another_machine_fetches_the_same_gguf(site, gguf_repo, name, tmp_path, monkeypatch):
    theirs = prepare(1, name.format(url=site.url), None, tmp_path / "state")
    Path(theirs.tokenizer_file).unlink()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "second" / "hub"))
    ours = fetch_here(theirs, tmp_path / "second")
    for own, other in zip(ours.weight_files, theirs.weight_files, strict=True):
        assert own.startswith(str(tmp_path / "second"))
        assert Path(own).read_bytes() == Path(other).read_bytes()


def test_other_ways_to_name_a_gguf_on_the_hub():
    assert split_name("hf.co/a/b:Q8_0") == ("a/b", "Q8_0")
    link = "https://huggingface.co/a/b/resolve/v2/sub/m%201.gguf?download=true"
    assert split_name(link) == ("https://huggingface.co/a/b/tree/v2", "sub/m 1.gguf")
    names = ["m-Q4_0.gguf", "m-Q4_0-00001-of-00002.gguf", "m-Q4_0_4_4.gguf", "m-UD-Q4_K_XL.gguf"]
    names += ["m-BF16.gguf", "m-f16.gguf", "n-f16.gguf"]
    found = [choose_file("a/b", names, tag) for tag in ("Q4_0", "ud-q4_k_xl", "bf16", "N-f16.gguf")]
    assert found == ["m-Q4_0.gguf", "m-UD-Q4_K_XL.gguf", "m-BF16.gguf", "n-f16.gguf"]
    with pytest.raises(ModelError, match=r"name one of m-f16\.gguf, n-f16\.gguf"):
        choose_file("a/b", names, "F16")
