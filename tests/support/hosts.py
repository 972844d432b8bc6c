"""Real hosts: network namespaces on one bridge, with no route out.

The namespaces have no names. This process holds them by descriptor, so they go with it, and the machine's own network
is never touched. Hosts cannot share memory: an arena is handed over only through an abstract Unix socket, and those
belong to one namespace.

    with network(2) as (a, b):
        subprocess.Popen(a.command("streamq", "serve", "--listen", f"tcp://{a.ip}:7000"))
        with b.entered():  # sockets, threads and processes that are made here belong to b for good
            ...
        b.cut()
        b.heal()
"""

import contextlib
import ctypes
import os
import shutil
import subprocess
import threading
from unittest import mock

import pytest
import zmq

from streamq.net import tunnel
from tests.support.waiting import eventually_sync

_CLONE_NEWNET = 0x40000000
_OWN = "/proc/thread-self/ns/net"
_PATH = f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin"
_TABLE = "inet faults"
_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@contextlib.contextmanager
def _coming_back():
    with open(_OWN) as home:
        try:
            yield
        finally:
            if os.stat(_OWN).st_ino != os.fstat(home.fileno()).st_ino:
                _checked(_libc.setns(home.fileno(), _CLONE_NEWNET))


class Host:
    """It can be sent to a child process, which then calls `enter`."""

    def __init__(self, number):
        self.name, self.ip, self.ip6 = f"host{number}", f"10.77.0.{number + 1}", f"fd77::{number + 1:x}"
        with _coming_back():
            _checked(_libc.unshare(_CLONE_NEWNET))
            self._fd = os.open(_OWN, os.O_RDONLY)
        self.path = f"/proc/{os.getpid()}/fd/{self._fd}"

    def __repr__(self):
        return self.name

    def enter(self):
        """Move the calling thread here."""
        with open(self.path) as namespace:
            _checked(_libc.setns(namespace.fileno(), _CLONE_NEWNET))

    @contextlib.contextmanager
    def entered(self):
        with _coming_back():
            self.enter()
            yield

    def command(self, *args):
        """A command line that runs here, with no process in between."""
        return ["nsenter", f"--net={self.path}", *map(str, args)]

    def tool(self, name, *args, script=None):
        with self.entered():
            done = subprocess.run([shutil.which(name, path=_PATH), *args], input=script, capture_output=True, text=True)
        assert not done.returncode, done.stderr
        return done.stdout

    def cut(self, *others, port=None):
        """Drop packets, both ways and silently: with `others` or with every host, on one TCP port or on all."""
        rules = []
        for chain, link, side in (("input", "iifname", "saddr"), ("output", "oifname", "daddr")):
            peers = [peer for other in others for peer in (f"ip {side} {other.ip}", f"ip6 {side} {other.ip6}")]
            for peer in peers or ["meta l4proto tcp"]:
                for match in [""] if port is None else [f"tcp sport {port}", f"tcp dport {port}"]:
                    rules.append((chain, f"{link} eth0 {peer} {match} drop"))
        self.filter(*rules)

    def filter(self, *rules):
        """Add nftables rules, each a pair of "input" or "output" and the rule."""
        lines = [f"add table {_TABLE}"]
        lines += [
            f"add chain {_TABLE} {hook} {{ type filter hook {hook} priority 0; }}" for hook in ("input", "output")
        ]
        lines += [f"add rule {_TABLE} {chain} {rule}" for chain, rule in rules]
        self.tool("nft", "-f", "-", script="\n".join(lines))

    def heal(self):
        self.tool("nft", "flush", "ruleset")

    def traffic(self):
        """The bytes that this host has received from the others, and sent to them."""
        with self.entered(), open("/proc/thread-self/net/dev") as table:
            counters = next(line.partition(":")[2].split() for line in table if line.strip().startswith("eth0:"))
        return int(counters[0]), int(counters[8])

    def close(self):
        os.close(self._fd)


@contextlib.contextmanager
def _zmq_for_each(hosts):
    """ZeroMQ connects from a thread of its context, which stays on the host where it began.

    With one context, the first host to use it would make every later connection of this process.
    """
    at_home, contexts = tunnel._context, {}
    namespaces = {os.stat(host.path).st_ino for host in hosts}

    def context(pid):
        if pid != owner or (namespace := os.stat(_OWN).st_ino) not in namespaces:
            return at_home(pid)
        return contexts.setdefault(namespace, zmq.Context())

    owner = os.getpid()
    with mock.patch.object(tunnel, "_context", context):
        yield
    eventually_sync(lambda: "streamq-tunnel" not in {thread.name for thread in threading.enumerate()})
    for each in contexts.values():
        each.term()


@contextlib.contextmanager
def network(count):
    """`count` hosts that reach each other and nothing else. It skips the test for a user who cannot have them."""
    if missing := [name for name in ("ip", "nft", "nsenter") if not shutil.which(name, path=_PATH)]:
        pytest.skip(f"hosts made of network namespaces need iproute2, nftables and util-linux: no {missing[0]} here")
    with contextlib.ExitStack() as made:
        try:
            switch, *hosts = [made.enter_context(contextlib.closing(Host(number))) for number in range(count + 1)]
        except OSError as error:
            pytest.skip(f"this user cannot make network namespaces ({error.strerror}): run the tests as root")
        lines = ["link add switch type bridge mcast_snooping 0", "link set switch up"]
        for host in hosts:
            lines.append(f"link add {host.name} type veth peer name eth0 netns {host.path}")
            lines.append(f"link set {host.name} master switch up")
        switch.tool("ip", "-batch", "-", script="\n".join(lines))
        for host in hosts:
            lines = [f"addr add {host.ip}/24 dev eth0", f"addr add {host.ip6}/64 dev eth0 nodad"]
            host.tool("ip", "-batch", "-", script="\n".join([*lines, "link set lo up", "link set eth0 up"]))
        with _zmq_for_each(hosts):
            yield hosts
