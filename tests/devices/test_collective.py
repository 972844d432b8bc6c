from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
import torch.distributed as dist

from streamq.devices import open_device
from streamq.devices.collective import Link
from streamq.errors import DeviceError, Timeout
from tests.devices.helpers import pattern
from tests.standin.fixtures import Child

SIZES = [0, 1, 3 << 20]


@pytest.fixture
def ends(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        links = list(pool.map(lambda rank: Link(tmp_path / "link", rank), (0, 1)))
        yield *links, pool
        for link in links:
            link.abort()


def echo(pipe, path, name=None):
    device = name and open_device(name)
    link = Link(path, 1, device)
    for size in SIZES:
        block = device.allocate(size) if device else torch.empty(size, dtype=torch.uint8)
        link.recv(block, after=device and device.record())
        block += 1
        link.send(block, after=device and device.record())
    try:
        pipe.recv()
    finally:
        link.abort()


def check_echo(link):
    device = link.device
    for size in SIZES:
        block = pattern(size).to(device.torch_device if device else "cpu") + 1
        link.send(block, after=device and device.record())
        link.recv(block)
        assert torch.equal(block.cpu(), pattern(size) + 2)


def test_bytes_cross_and_a_killed_peer_is_an_error(tmp_path):
    with Child(echo, tmp_path / "link") as child, ThreadPoolExecutor(1) as pool:
        link = Link(tmp_path / "link", 0)
        check_echo(link)
        assert not dist.is_initialized()
        pending = pool.submit(link.recv, pattern(8), timeout_s=60)
        child.kill()
        with pytest.raises(DeviceError, match="link failed"):
            pending.result()
        with pytest.raises(DeviceError, match="closed"):
            link.send(pattern(8))


def test_bytes_cross_between_cards(rig, tmp_path):
    rig.spawn(echo, tmp_path / "link", str(rig.other))
    link = Link(tmp_path / "link", 0, rig.device)
    check_echo(link)
    link.abort()


def vanish(pipe, path, name):
    link = Link(path, 1, open_device(name))
    link._move_on_card = lambda *_: (pipe.send("agreed"), pipe.recv())
    link.send(link.device.allocate(8))


def test_a_card_that_dies_in_a_transfer_is_noticed(runtime, tmp_path):
    device = open_device(f"{runtime.vendor}:0")
    with Child(vanish, tmp_path / "link", f"{runtime.vendor}:1", vendor=runtime.vendor) as child:
        link = Link(tmp_path / "link", 0, device)
        with ThreadPoolExecutor(1, initializer=device.bind) as pool:
            pending = pool.submit(link.recv, device.allocate(8), timeout_s=600)
            child.recv()
            child.kill()
            with pytest.raises(DeviceError, match="link failed"):
                pending.result(60)


def dawdle(pipe, path, name):
    link = Link(path, 1, open_device(name))
    move = link._move_on_card
    link._move_on_card = lambda *args: (pipe.recv(), move(*args))
    for seed in range(2):
        link.send(pattern(8, seed).to(name))
    pipe.recv()


def test_a_slow_card_is_not_taken_for_dead(runtime, tmp_path, monkeypatch):
    device, probe, probes = open_device(f"{runtime.vendor}:0"), Link._probe, []

    def release_after_three(link, work):
        probes.append(probe(link, work))
        if len(probes) == 3:
            child.send("go")

    monkeypatch.setattr("streamq.devices.collective._PROBE_S", 0.01)
    monkeypatch.setattr(Link, "_probe", release_after_three)
    with Child(dawdle, tmp_path / "link", f"{runtime.vendor}:1", vendor=runtime.vendor) as child:
        link, block = Link(tmp_path / "link", 0, device), device.allocate(8)
        for seed in range(2):
            probes.clear()
            link.recv(block, after=device.record())
            assert torch.equal(block.cpu(), pattern(8, seed))
        link.abort()


def refused(pipe, path, name):
    with pytest.raises(DeviceError) as caught:
        Link(path, 1, name and open_device(name))
    pipe.send(str(caught.value))


@pytest.mark.parametrize(("same_card", "message"), [(True, "use IPC"), (False, "cannot join")])
def test_ends_that_no_backend_joins_are_refused(rig, tmp_path, same_card, message):
    child = rig.spawn(refused, tmp_path / "link", str(rig.device) if same_card else None)
    with pytest.raises(DeviceError, match=message):
        Link(tmp_path / "link", 0, rig.device)
    assert message in child.recv()


def trainer(pipe, folder, rank):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    world, link, block = dist.group.WORLD, Link(folder / "link", 1 - rank), pattern(64, seed=rank)
    (link.recv if rank else link.send)(block)
    dist.barrier()
    link.abort()
    total = torch.tensor([rank + 1])
    dist.all_reduce(total)
    pipe.send((torch.equal(block, pattern(64)), total.item(), dist.group.WORLD is world, dist.get_pg_count()))
    dist.destroy_process_group()


def test_the_users_group_is_left_alone(tmp_path):
    with Child(trainer, tmp_path, 0) as first, Child(trainer, tmp_path, 1) as second:
        assert first.recv() == second.recv() == (True, 3, True, 1)


def test_a_link_listens_on_loopback_only(ends):
    sockets = pytest.importorskip("psutil").Process().net_connections()
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}


def test_a_peer_that_never_joins(tmp_path):
    with pytest.raises(Timeout, match="peer to join"):
        Link(tmp_path / "link", 0, timeout_s=0.05)


def test_a_timeout_closes_both_ends(ends):
    near, far, _ = ends
    with pytest.raises(Timeout, match="peer to send 8 bytes"):
        near.recv(pattern(8), timeout_s=0.05)
    with pytest.raises(DeviceError):
        far.send(pattern(8))
    assert near.closed and far.closed


def test_abort_wakes_a_blocked_call(ends):
    near, _, pool = ends
    calls = [pool.submit(near.recv, pattern(8), timeout_s=600) for _ in range(2)]
    (second,), (first,) = wait(calls, return_when="FIRST_COMPLETED")
    assert "busy" in str(second.exception())
    near.abort()
    assert "aborted" in str(first.exception(60))


@pytest.mark.parametrize(("call", "size"), [("send", 8), ("recv", 4), ("recv", 16)])
def test_ends_that_disagree_both_fail(ends, call, size):
    near, far, pool = ends
    calls = [pool.submit(near.send, pattern(8)), pool.submit(getattr(far, call), pattern(size))]
    errors = [call.exception() for call in calls]
    assert all(isinstance(error, DeviceError) for error in errors)
    assert any(" of the link " in str(error) for error in errors)


def test_only_bytes_are_taken(ends):
    with pytest.raises(DeviceError, match="uint8"):
        ends[0].send(torch.zeros(4))
    assert not ends[0].closed
