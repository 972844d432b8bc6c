"""The hosts that the other tests stand on."""

import errno
import socket
import subprocess

import pytest

import streamq
from streamq.net import tunnel
from streamq.net.access import key_of
from tests.support.hosts import network


def test_hosts_reach_each_other_until_cut_and_share_no_abstract_socket():
    with network(2) as (a, b):
        with a.entered():
            listener = socket.create_server(("::", 7000), family=socket.AF_INET6, dualstack_ipv6=True)
            door = socket.create_server("\0door", family=socket.AF_UNIX)
        with listener, door, b.entered(), socket.socket(socket.AF_UNIX) as knock:
            assert knock.connect_ex("\0door") == errno.ECONNREFUSED
            for ip in (a.ip, a.ip6):
                socket.create_connection((ip, 7000), 10).close()
                a.cut(b)
                with pytest.raises(TimeoutError):
                    socket.create_connection((ip, 7000), 0.05)
                a.heal()
                socket.create_connection((ip, 7000), 10).close()
        assert min(a.traffic()) > 0
        assert "default" not in b.tool("ip", "route") + b.tool("ip", "-6", "route")
        assert "eth0" in subprocess.check_output(b.command("cat", "/proc/net/dev"), text=True)


async def test_a_connection_is_made_from_the_host_that_asks_for_it(start):
    """The engine listens on the loopback of this machine, which no host can reach."""
    sq = await start(listen="tcp://127.0.0.1:0", token="t")

    def dial():
        tunnel.connect(sq.address, key_of("t"), 30, 30).resources.close()

    with network(1) as (host,):
        for _ in range(2):
            with host.entered(), pytest.raises(streamq.EngineUnavailable, match="refused"):
                dial()
            dial()
    dial()
