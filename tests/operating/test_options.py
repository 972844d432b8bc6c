"""Arguments, flags, variables and the file."""

import json
import re
import signal

import pytest

import streamq
from streamq import UsageError
from streamq.cli import serve as serve_command
from streamq.compat import settings
from streamq.config.arguments import StartOptions
from streamq.config.options import OPTIONS
from streamq.config.sources import CLIENT_ARGUMENTS, configure
from streamq.sizes import MiB
from tests.support import ROOT, payload, python, serve


@pytest.fixture
def toml(tmp_path):
    def write(text):
        (path := tmp_path / "streamq.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


async def refusal(**options):
    with pytest.raises(UsageError) as caught:
        async with streamq.start(**options):
            pass
    return str(caught.value)


def test_start_the_flags_and_the_manual_have_the_same_options():
    assert {*StartOptions.__annotations__} == {*OPTIONS, *CLIENT_ARGUMENTS, "config"}
    assert {flag.name for flag in serve_command.params} == {*OPTIONS, "config"}
    manual = (ROOT / "docs/operating.md").read_text().partition("## Options")[2]
    assert [name for name in OPTIONS if not re.search(rf"^\| `{name}` \|", manual, re.MULTILINE)] == []


async def test_an_argument_beats_a_variable_which_beats_the_file(no_leaks, toml, tmp_path, monkeypatch):
    path = toml('memory = "1MiB"\nspill_limit = "1MiB"\nspill_dir = "beside the file"\nnode_timeout = 3')
    for name, text in {"CONFIG": str(path), "MEMORY": "2MiB", "SPILL_LIMIT": "2MiB", "SPILL_DIR": ""}.items():
        monkeypatch.setenv(f"STREAMQ_{name}", text)
    async with streamq.start(memory="3MiB", spill_limit=None) as sq:
        stats = await sq.stats()
    assert (stats["memory"]["budget_bytes"], stats["spill"]["limit_bytes"]) == (3 * MiB, 2 * MiB)
    assert stats["spill"]["directory"].startswith(str(tmp_path / "beside the file"))


def test_a_token_and_a_token_file_are_one_option(toml, tmp_path, monkeypatch):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbffrom a file\r\n")
    path = toml('token_file = "token"')
    assert configure(path).values == {"token": "from a file"}
    monkeypatch.setenv("STREAMQ_TOKEN", "from a variable")
    assert configure(path).values == {"token": "from a variable"}
    assert configure(token_file=tmp_path / "token").values == {"token": "from a file"}


@pytest.mark.parametrize("start", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_may_have_a_bom_and_crlf(toml, start, newline):
    path = toml(start + newline.join(['memory = "1GiB"', "# 端口", 'bulk_port = "7401"', 'node_name = "甲"', ""]))
    assert configure(path).values == {"memory": "1GiB", "bulk_port": 7401, "node_name": "甲"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('memroy = "1GiB"', "no option 'memroy': did you mean 'memory'?"),
        ('spill-dir = "x"', "did you mean 'spill_dir'?"),
        ("zzz = 1", "no option 'zzz': it takes memory, "),
        ('memory = "512MiBs"', "memory='512MiBs' is not a size: did you mean '512MiB'?"),
        (f'memory = "{"9" * 400}"', "is not a size"),
        ("memory = true", "memory=True is not a size"),
        ("memory = 4GiB", "line 1"),
        ('[streamq]\nmemory = "1GiB"', "under no [heading]"),
        ("allow_pickle = true", "give allow_pickle= to start()"),
        ("listen = 7400", "the address '7400'"),
        ("spill_dir = [1]", "is not a path"),
        ("metrics = true", "metrics=True must be a port"),
        ('log_level = "loud"', "must be one of debug, "),
        ('token_file = "absent"', "No such file"),
        ("token_file = 5", "token_file (from the file"),
        ('listen = "tcp://127.0.0.1:0"\ntoken = "secret"\njoin = "nowhere"', "the address 'nowhere'"),
        ('memory = "1GiB"'.encode("utf-16"), "save it as UTF-8"),
    ],
    ids=lambda value: repr(value)[:24],
)
async def test_a_fault_in_the_file_is_named_with_the_file(toml, text, message):
    path = toml(text)
    error = await refusal(config=path)
    assert message in error and str(path) in error


@pytest.mark.parametrize(
    ("variable", "text", "message"),
    [
        ("STREAMQ_MEMROY", "1GiB", "did you mean STREAMQ_MEMORY?"),
        ("STREAMQ_memory", "1GiB", "did you mean STREAMQ_MEMORY?"),
        ("STREAMQ_ADRESS", "ipc://@x", "did you mean STREAMQ_ADDRESS?"),
        ("STREAMQ_MEMORY", "4 gibibytes", "did you mean '4GiB'?"),
        ("STREAMQ_BULK_PORT", "many", "must be a whole number"),
        ("STREAMQ_CONFIG", "/absent.toml", "No such file"),
        ("STREAMQ_HBM", "1GiB", "give hbm= to start()"),
    ],
)
async def test_a_fault_in_a_variable_is_named_with_the_variable(monkeypatch, variable, text, message):
    monkeypatch.setenv(variable, text)
    error = await refusal()
    assert message in error and variable in error


async def test_a_misspelt_argument_or_flag_gets_a_suggestion():
    assert await refusal(spil_dir="x") == "start() has no option 'spil_dir': did you mean 'spill_dir'?"
    with pytest.raises(UsageError, match="did you mean 'engine_timeout'"):
        streamq.sync.connect(engine_timout=1)
    run = python("-m", "streamq", "serve", "--memroy", "1GiB")
    assert run.returncode == 2 and "--memroy" in run.stderr and "--memory" in run.stderr


def test_variables_of_kubernetes_and_of_the_site_are_no_error(monkeypatch, caplog):
    link = "tcp://127.0.0.1:7700"
    theirs = {"PORT": link, "METRICS_PORT": link, "PORT_7700_TCP_ADDR": "x", "SERVICE_HOST": "x", "HOME": "/opt"}
    for name, text in theirs.items():
        monkeypatch.setenv(f"STREAMQ_{name}", text)
    assert configure().values == configure().values == {}
    assert caplog.messages == ["ignoring 'STREAMQ_HOME', which is not one of streamq's variables"]


def test_one_file_serves_a_catalog_and_its_stores(toml):
    def engine(**arguments):
        return configure(toml('token = "t"\nmetrics = 9464'), **arguments).engine()

    assert engine(listen="tcp://127.0.0.1:0").metrics == ("127.0.0.1", 9464)
    assert engine(join="tcp://127.0.0.1:1").metrics is None
    with pytest.raises(UsageError, match="is for the catalog"):
        engine(join="tcp://127.0.0.1:1", metrics=1)


def test_the_drop_in_reads_the_file_and_passes_it_on_without_the_token(toml, tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMQ_CONFIG", str(toml('data_dir = "data"\ntoken = "secret"')))
    assert settings.read_settings(None).durable
    assert settings.variables() == {"STREAMQ_DATA_DIR": str(tmp_path / "data")}


def test_sigterm_keeps_what_is_durable_and_leaves_nothing_else(no_leaks, toml, tmp_path, capfd):
    path = toml('memory = "1MiB"\nspill_dir = "spill"\ndata_dir = "data"\nmetrics = 0\nlog_level = "info"')
    with serve("--config", path) as engine, streamq.sync.connect(engine.address) as sq:
        sq.stream("kept", durable=True).put("k", {"x": 1})
        for key in "abcdef":
            sq.stream("spilt").put(key, {"x": payload(key, 1 << 18)})
        assert list((tmp_path / "spill").rglob("*.seg"))
        engine.send_signal(signal.SIGTERM)
        assert engine.wait(60) == 0
    assert list((tmp_path / "spill").iterdir()) == []
    logged = [line.split(" ", 2)[2] for line in capfd.readouterr().err.splitlines()]
    assert logged[-2:] == ["INFO streamq: stopping", "INFO streamq: stopped"]
    report = json.loads(python("-m", "streamq", "inspect", "--json", tmp_path / "data").stdout)
    assert report["intact"] and report["streams"]["kept"]["samples"] == 1
