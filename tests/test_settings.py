import tomllib

import pytest

from minivllm import SettingsError
from minivllm.api.admin import accept_change
from minivllm.api.served import Catalog
from minivllm.cli.parser import parse
from minivllm.frontend.keys import Keys
from minivllm.settings import (
    LIVE_SETTINGS,
    Settings,
    as_environment,
    changed_settings,
    load_settings,
)
from minivllm.settings.sources import unknown_variables
from tests.support.server import ROOT
from tools import settings_page

FILES = [ROOT / "tests/samples/config-v1.toml", *sorted((ROOT / "configs").glob("*.toml"))]


@pytest.fixture
def load(tmp_path):
    def load(content=b"", flags=None, **variables):
        (path := tmp_path / "minivllm.toml").write_bytes(content)
        environ = {f"MINIVLLM_{name}": value for name, value in variables.items()}
        return load_settings(Settings, flags or {}, environ | {"MINIVLLM_CONFIG": str(path)})

    return load


def test_flag_then_environment_then_file_then_default(load):
    file = b"port = 1\nthreads = 1\nmax_model_len = 100"
    settings = load(file, {"port": "3", "threads": None}, PORT="2", THREADS="2", HOST="")
    assert (settings.port, settings.threads, settings.max_model_len) == (3, 2, 100)
    assert (settings.host, settings.batch_window_ms) == ("127.0.0.1", 50)


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_a_stored_file_is_read_whole_and_reaches_child_processes(path):
    written = tomllib.loads(path.read_text())
    assert written.pop("version") == 1
    settings = load_settings(Settings, {"config": path}, {})
    assert settings.model_dump(mode="json", exclude_unset=True) == written
    assert load_settings(Settings, {}, as_environment(settings)) == settings


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_ordinary_variations_of_a_file(load, encoding, end):
    lines = ['Max-Batch-Size = "4"', 'device = "CPU"', 'model = "/home/josé/£5"', ""]
    settings = load(end.join(lines).encode(encoding))
    assert (settings.max_batch_size, settings.device, settings.model) == (4, "cpu", "/home/josé/£5")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"port = 0", r"invalid port 0 in .*minivllm.toml"),
        (b"threads = true", "invalid threads True"),
        (b"kv_cache_fraction = nan", "invalid kv_cache_fraction"),
        (b'precision = "int3"', "'fp16', 'int8' or 'int4'"),
        (b"max_batch_siz = 1", "did you mean max_batch_size"),
        (b"\nport = ", "not valid TOML"),
        (b"```toml\nport = 1\n```", "line 1.*code fence"),
        ("\nport =\xa01\n".encode(), "line 2.*no-break space"),
        ("model = “a/b”\n".encode(), "curly quotes"),
        (b"model = '\x81'\n\n\n", "not UTF-8, UTF-16 or Windows-1252"),
        (b'ray_address = "local"', "needs launcher = ray"),
        (b'launcher = "ray"\nray_address = "ray://head:10001"', "local, auto or host:port"),
        (b"version = 2", "has version 2"),
        (b'[keys]\na = "x"\nb = "x"', "a and b have the same key"),
        (b'[keys.a]\nkey = "x"\nmax_request = 1', r"invalid keys\.a\.max_request"),
        (b'[keys.a]\nkey = "x"\nmodels = "gpt5"', "has the model 'gpt5', which is not one of ours"),
        (b'api_key = "x"\n[keys]\na = "x"', "the key a is the same as api_key"),
        (b"[models.a]\nport = 1", "a cannot have its own port"),
        (b'[models.a]\nprecision = "int3"', "for the model a: invalid precision"),
        (b'[models.qwen2.5]\nmodel = "a/b"', r'needs quotes: \[models."qwen2.5"\]'),
        (b'models = "a"\nadapters = "A=/x"', "a is the name of two models or adapters"),
        (b'adapters = "/x"', "like NAME=PATH"),
        (b'adapters = "a=/x, A=/y"', "two have the same name"),
        (b'tls_key = "k.pem"', "tls_key needs a tls_cert"),
    ],
)
def test_a_bad_file_is_explained(load, content, message):
    with pytest.raises(SettingsError, match=message):
        load(content)


def test_models_keys_and_adapters_are_the_same_as_text_and_as_tables(load):
    tables = load(
        b"""threads = 3
        precision = "int8"
        adapters = {sql = "/lora/a=b"}
        models = {"a/b" = {}, small = {Model = "c/d"}}
        keys = {ann = {Key = "s3cret"}}"""
    )
    flags = {"threads": 3, "precision": "int8", "keys": '{"ann": "s3cret"}'}
    assert load(flags=flags, MODELS="a/b, small = c/d,", ADAPTERS="sql=/lora/a=b") == tables
    assert load_settings(Settings, {}, as_environment(tables)) == tables
    small = tables.of_model("small")
    assert (small.model, small.threads, small.precision, small.adapters) == ("c/d", 3, "auto", {})
    assert "s3cret" not in repr(tables)


def test_an_error_shows_no_key(load):
    with pytest.raises(SettingsError, match="no spaces") as caught:
        load(b'[keys.a]\nkey = "s3cret with spaces"')
    assert "s3cret" not in str(caught.value)


def test_a_bad_variable_or_path_is_named(load):
    with pytest.raises(SettingsError, match="'x' in MINIVLLM_PORT"):
        load(PORT="x")
    with pytest.raises(SettingsError, match=r"cannot read the config file missing\.toml"):
        load(flags={"config": "missing.toml"})
    assert unknown_variables({"MINIVLLM_PROT": "1", "MINIVLLM_PORT": "1"}) == ["MINIVLLM_PROT"]


def from_flags(*flags):
    options = parse(["serve", *flags])
    return load_settings(Settings, options | {"command": None, "notes": None}, {})


def test_every_api_key_works_however_it_is_given(load):
    settings = from_flags("--api-key", "a,b", "--api-key=c", "--api-key", "[d]")
    assert settings == load(b'api_key = ["a,b", "c", "[d]"]') == load(API_KEY='["a,b","c","[d]"]')
    assert load_settings(Settings, {}, as_environment(settings)) == settings
    keys = Keys(settings.api_key, {})
    assert all(keys.identify({"x-api-key": key}) for key in ("a,b", "c", "[d]"))
    assert load(API_KEY="a,b").api_key == ("a,b",)
    for bad in (b"api_key = []", b'api_key = "two words"'):
        with pytest.raises(SettingsError, match="invalid api_key in"):
            load(bad)


def test_no_repeated_flag_loses_part_of_a_list(capsys):
    settings = from_flags("--allowed-hosts=a,b", "--allowed-hosts=c", "--models=d", "--models=e")
    assert (settings.allowed_hosts, list(settings.models)) == (("a", "b", "c"), ["d", "e"])
    assert from_flags("--port=1", "--port=2").port == 2
    with pytest.raises(SystemExit):
        from_flags("--keys={}", "--keys={}")
    assert "only once" in capsys.readouterr().err


@pytest.mark.parametrize("name", LIVE_SETTINGS)
def test_null_unsets_a_live_setting(name):
    before = Settings(**{name: "round-robin" if name == "routing" else 1}, port=1)
    change = accept_change("config", {name: None}, "", Catalog([]))
    after = changed_settings(before, change.fields)
    assert after == Settings(port=1) and after.model_fields_set == {"port"}


def test_the_manual_is_what_the_code_says():
    assert settings_page.PAGE.read_text() == settings_page.page(), "python -m tools.settings_page"
