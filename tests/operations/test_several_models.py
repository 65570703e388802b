"""One server with several models, an adapter, named keys and TLS."""

import itertools
import json
import os
import shutil
import signal
import ssl
import subprocess
import sys

import grpc
import httpx2
import ollama
import openai
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from minivllm import LLM, SamplingParams, SettingsError
from minivllm.utils.tls import check_certificate
from tests.support import adapters, tiny
from tests.support.server import Server, describe_now, eventually, free_port

PROMPT = tiny.ids(70)
GREEDY = {"prompt": PROMPT, "temperature": 0, "extra_body": {"ignore_eos": True}}


def make_certificate(folder, *more):
    folder.mkdir(exist_ok=True)
    cert, key = folder / "cert.pem", folder / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run([*command.split(), *names, *(more or ["-nodes"])], check=True, stderr=-3)
    return cert, key


@pytest.fixture(scope="module")
def app(tiny_llama, tmp_path_factory):
    folder, grpc_port = tmp_path_factory.mktemp("app"), free_port()
    describe_now(other := tiny.build(folder / "other", "gpt2"))
    describe_now(tiny_llama)
    cert, key = make_certificate(folder)
    (config := folder / "app.toml").write_text(f"""
        model = "{tiny_llama}"
        served_model_name = "main"
        tls_cert = "{cert}"
        tls_key = "{key}"
        grpc_port = {grpc_port}
        models.other = {{model = "{other}", max_model_len = 100, keep_alive_s = 2}}
        models.broken = "{folder}/nowhere"
        keys = {{ann = "A", bob = "B"}}
    """)
    with Server(f"--config={config}") as server:
        server.wait_until_ready()
        server.cert, server.config, server.other, server.grpc_port = cert, config, other, grpc_port
        server.url = f"https://127.0.0.1:{server.port}"
        server.trust = ssl.create_default_context(cafile=cert)
        with httpx2.Client(verify=server.trust, timeout=120) as http:
            options = {"base_url": f"{server.url}/v1", "http_client": http, "max_retries": 0}
            server.ann, server.bob = (openai.OpenAI(api_key=key, **options) for key in "AB")
            yield server
        server.press_ctrl_c()
        assert server.assert_gone() == 0


def admin(app, *words):
    command = [sys.executable, "-m", "minivllm", "admin", f"--config={app.config}"]
    done = subprocess.run([*command, f"--port={app.port}", *words], capture_output=True, text=True)
    return json.loads(done.stdout) if done.returncode == 0 else done.stderr


def text_of(client, model, max_tokens=8):
    return client.completions.create(model=model, max_tokens=max_tokens, **GREEDY).choices[0].text


def test_both_ports_speak_only_tls(app):
    assert f"ready at {app.url}" in app.log()
    with pytest.raises(httpx2.TransportError):
        httpx2.get(f"http://127.0.0.1:{app.port}/health")
    address, ask = f"127.0.0.1:{app.grpc_port}", health_pb2.HealthCheckRequest()
    with grpc.secure_channel(
        address, grpc.ssl_channel_credentials(app.cert.read_bytes())
    ) as secure:
        assert health_pb2_grpc.HealthStub(secure).Check(ask, timeout=30).status
    with grpc.insecure_channel(address) as plain, pytest.raises(grpc.RpcError):
        health_pb2_grpc.HealthStub(plain).Check(ask, timeout=30)


def test_a_second_model_loads_answers_as_itself_and_unloads(app):
    params = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)
    [expected] = LLM(app.other).generate([PROMPT], params)
    with ollama.Client(app.url, verify=app.trust, headers={"x-api-key": "A"}) as client:

        def loaded():
            return [each.model for each in client.ps().models]

        assert [each.id for each in app.ann.models.list()] == ["main", "other", "broken"]
        assert loaded() == ["main:latest"]
        assert text_of(app.ann, "other") == expected.text != text_of(app.ann, "main")
        assert loaded() == ["main:latest", "other:latest"]
        with pytest.raises(openai.BadRequestError, match="context length is 100"):
            text_of(app.ann, "other", 50)
        eventually(lambda: loaded() == ["main:latest"])
    assert text_of(app.ann, "other") == expected.text
    metrics = httpx2.get(f"{app.url}/metrics", verify=app.trust, headers={"x-api-key": "A"}).text
    assert 'generation_tokens_total{model_name="other"} 16.0' in metrics


def test_a_model_that_cannot_load_fails_only_its_requests(app):
    with pytest.raises(openai.InternalServerError, match=r"broken cannot be loaded: .*nowhere"):
        text_of(app.ann, "broken")
    assert text_of(app.ann, "main")


def test_one_keys_prompts_are_no_cache_hits_for_another(app):
    def cached(client, **salt):
        reply = client.completions.create(model="main", prompt=tiny.ids(70, 1), extra_body=salt)
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached(app.ann), cached(app.ann), cached(app.bob)] == [0, 64, 0]
    assert cached(app.bob, cache_salt="ann") == 0
    assert admin(app, "keys")["keys"]["bob"]["prompt_tokens"] == 140


def test_a_stream_keeps_its_adapter_through_a_lost_folder_and_a_killed_worker(
    app, tiny_llama, tmp_path
):
    folder = adapters.build(tiny_llama, tmp_path / "lora")
    assert "the adapter sql" in admin(app, "load-adapter", "sql", folder, "--base=other")
    assert admin(app, "load-adapter", "sql", folder) == {"adapters": ["sql"]}
    assert app.ann.models.retrieve("sql").parent == "main"
    base, expected = text_of(app.ann, "main", 50), text_of(app.ann, "sql", 3000)
    assert not expected.startswith(base)
    shutil.rmtree(folder)
    [worker] = admin(app, "status")["workers"]
    stream = app.bob.completions.create(model="sql", max_tokens=3000, stream=True, **GREEDY)
    first = next(stream)
    os.kill(worker["pid"], signal.SIGKILL)
    assert "".join(each.choices[0].text for each in itertools.chain([first], stream)) == expected
    assert admin(app, "unload-adapter", "sql") == {"adapters": []}
    with pytest.raises(openai.NotFoundError):
        text_of(app.ann, "sql")
    assert text_of(app.ann, "main", 50) == base


def test_a_certificate_that_cannot_be_used_is_explained(tmp_path):
    cert, key = make_certificate(tmp_path / "a")
    locked = make_certificate(tmp_path / "b", "-passout", "pass:word")
    cases = {
        "is not the key of": (cert, make_certificate(tmp_path / "c")[1]),
        "has a password": locked,
        "must hold a certificate and its key": (cert, None),
        "cannot read the tls_key": (cert, tmp_path / "none"),
    }
    for message, files in cases.items():
        with pytest.raises(SettingsError, match=message):
            check_certificate(*files)
    check_certificate(cert, key)
