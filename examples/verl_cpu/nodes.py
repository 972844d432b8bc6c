"""The job's Ray cluster: one node, which veRL starts itself, or two that are running before the job begins."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import click

from .processes import running

# The GPUs are not real. veRL places its ranks by them.
_RESOURCES = {"num_cpus": 16, "num_gpus": 2, "object_store_memory": 200_000_000, "include_dashboard": False}
_ADDRESSES, _PORT = ("10.79.0.1", "10.79.0.2"), 6379


class Cluster(NamedTuple):
    """What the job's command needs in order to run on it."""

    prefix: list[str]
    environment: dict[str, str]
    settings: dict[str, Any]


ONE = Cluster(
    prefix=[],
    # A new cluster, even if the user has one running, and on the loopback address.
    environment={"RAY_ADDRESS": "local", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "GLOO_SOCKET_IFNAME": "lo"},
    settings={f"++ray_kwargs.ray_init.{name}": value for name, value in _RESOURCES.items()},
)


@contextlib.contextmanager
def two(environment: dict[str, str], log: Path) -> Iterator[Cluster]:
    """Each node has a network namespace, so the two share no memory and talk over TCP, as two hosts would."""
    head_address = f"{_ADDRESSES[0]}:{_PORT}"
    environment = environment | {"GLOO_SOCKET_IFNAME": "eth0"}
    roles = [["--head", f"--port={_PORT}", "--include-dashboard=false"], [f"--address={head_address}"]]
    resources = [f"--{name.replace('_', '-')}={_RESOURCES[name]}" for name in _RESOURCES if name != "include_dashboard"]
    with contextlib.ExitStack() as stack:
        hosts = stack.enter_context(_joined_namespaces())
        for number, (enter, address, role) in enumerate(zip(hosts, _ADDRESSES, roles, strict=True)):
            start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", f"--node-ip-address={address}"]
            node_log = log.with_name(f"node-{number}.txt")
            node = stack.enter_context(running([*enter, *start, *role, *resources], environment, node_log))
            while b"Ray runtime started" not in node_log.read_bytes():
                if node.poll() is not None:
                    raise click.ClickException(f"a Ray node did not start: see {node_log}")
                time.sleep(0.2)
        yield Cluster(hosts[0], {"RAY_ADDRESS": head_address}, {})


@contextlib.contextmanager
def _joined_namespaces() -> Iterator[list[list[str]]]:
    """Two networks with a cable between them and no route out. It gives the prefix that runs a command in each."""
    with contextlib.ExitStack() as stack:
        try:
            pids = [stack.enter_context(_namespace()) for _ in _ADDRESSES]
            hosts = [["nsenter", f"--target={pid}", "--net"] for pid in pids]
            _ip(hosts[0], f"link add eth0 type veth peer name eth0 netns {pids[1]}")
            for enter, address in zip(hosts, _ADDRESSES, strict=True):
                _ip(enter, f"addr add {address}/24 dev eth0", "link set eth0 up", "link set lo up")
        except (OSError, subprocess.CalledProcessError) as error:
            raise click.ClickException(
                f"two_nodes needs `unshare`, `nsenter` and `ip`, and root or user namespaces: {error}"
            ) from None
        yield hosts


@contextlib.contextmanager
def _namespace() -> Iterator[int]:
    """The id of a process that holds a new network namespace until its input closes."""
    command = ["unshare", "--net", "sh", "-c", "echo; read -r _"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not (holder.stdout and holder.stdout.readline()):
            raise OSError("this user cannot make a network namespace")
        yield holder.pid


def _ip(enter: list[str], *lines: str) -> None:
    path = {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
    subprocess.run([*enter, "ip", "-batch", "-"], input="\n".join(lines), text=True, env=path, check=True)
