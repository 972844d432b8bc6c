"""None of these starts a transfer engine."""

import sys

import pytest

import streamq
from streamq.cli.doctor import report
from streamq.config.sources import configure
from streamq.errors import PathError, UsageError
from streamq.net import fabric
from streamq.paths.router import Router


def finding():
    lines = list(report([]))
    first = next(index for index, line in enumerate(lines) if line.split()[0] == "fabric")
    return " ".join(lines[first : first + 2])


@pytest.fixture
def nics(tmp_path, monkeypatch):
    monkeypatch.setattr(fabric, "_RDMA_DEVICES", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("value", [True, "", "roce", "tcp:eth0", "rdma:"])
async def test_a_wrong_kind_is_refused_with_the_right_ones(value):
    with pytest.raises(UsageError, match="must be 'rdma'"):
        async with streamq.start(fabric=value):
            pass


def test_it_is_off_unless_asked_for(monkeypatch):
    def engine(**options):
        return configure(**{"listen": "tcp://127.0.0.1:0", "token": "t", **options}).engine().fabric

    assert engine() is None and "fabric" not in Router().drivers
    with pytest.raises(UsageError, match="opt-in"):
        Router(["fabric"])
    with pytest.raises(UsageError, match="for a cluster"):
        engine(listen=None, fabric="tcp")
    monkeypatch.setenv("STREAMQ_FABRIC", "rdma:mlx5_0,mlx5_1")
    assert engine() == ("rdma", "mlx5_0,mlx5_1")
    assert engine(fabric="off") is None and engine(listen=None) is None


def test_without_mooncake_the_error_and_the_doctor_say_what_to_install(monkeypatch):
    monkeypatch.setattr(fabric, "load", fabric.load.__wrapped__)
    monkeypatch.setitem(sys.modules, "mooncake.engine", None)
    with pytest.raises(PathError, match=r"streamq\[fabric\]"):
        Router(fabric=fabric.Spec("tcp"))
    assert "not usable" in finding() and "remedy: install 'streamq[fabric]'" in finding()


def test_rdma_is_refused_where_mooncake_would_silently_use_tcp(mooncake, nics, monkeypatch):
    with pytest.raises(PathError, match="needs an RDMA device"):
        fabric.check(fabric.Spec("rdma"))
    assert "'rdma'" not in finding()
    (nics / "mlx5_0").mkdir()
    fabric.check(fabric.Spec("rdma", "mlx5_0"))
    assert "usable" in finding() and "'rdma'" in finding()
    with pytest.raises(PathError, match="needs mlx5_1"):
        fabric.check(fabric.Spec("rdma", "mlx5_1"))
    for name in ("MC_FORCE_TCP", "MC_SLICE_TIMEOUT"):
        monkeypatch.setenv(name, "1")
        with pytest.raises(UsageError, match=name):
            fabric.check(fabric.Spec("rdma"))
