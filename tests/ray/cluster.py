"""A real Ray cluster whose nodes are network namespaces with no route out."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.support import eventually_sync
from tests.support.hosts import network
from tests.support.processes import PYTHONPATH, RAY_TOKEN, ROOT, is_alive

_PORT = 6379
# A node that refuses connections is dead within a second. One that is only slow still has ten for each answer.
_SETTINGS = {
    **RAY_TOKEN,
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_health_check_period_ms": "200",
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_worker_niceness": "0",  # at Ray's 15, workers and their engines starve beside other tests
    "RAY_raylet_start_wait_time_s": "300",
    "RAY_gcs_server_port_wait_time_s": "300",
}
# The shell is process 1 of the node: the kernel ends every daemon and worker with it.
_CONTAINED = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child", "sh", "-c", '"$@"; exit $?', "sh"]


class RayCluster:
    """Node `n` has the resource `node<n>`, and one CPU."""

    def __init__(self, hosts, directory, env):
        self.hosts, self.directory = hosts, Path(directory)
        self.address = f"{hosts[0].ip}:{_PORT}"
        self.env = {**os.environ, "PYTHONPATH": PYTHONPATH, **_SETTINGS, **env}
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)  # or each worker and engine would compile streamq again
        self.nodes = {}

    def add(self, number, *flags):
        """Start a node, and return when Ray has it. Node 0 is the head.

        Some of Ray's waits at its start cannot be set, and a loaded machine can miss them. It then exits or hangs.
        """
        log = self.directory / f"node{number}.log"
        assert self._start(number, log, flags) or self._start(number, log, flags), log.read_text()

    def _start(self, number, log, flags):
        host = self.hosts[number]
        role = [f"--address={self.address}"]
        if number == 0:
            role = ["--head", f"--port={_PORT}", "--include-dashboard=false", f"--temp-dir={self.directory}"]
        options = [f"--node-ip-address={host.ip}", f'--resources={{"node{number}": 100}}', "--num-cpus=1"]
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--object-store-memory=80000000"]
        in_the_cloud = {"RAY_CLOUD_INSTANCE_ID": str(number), "RAY_NODE_TYPE_NAME": f"node{number}"}
        with log.open("w") as output:
            self.nodes[number] = node = subprocess.Popen(
                host.command("setpriv", "--pdeathsig=KILL", *_CONTAINED, *command, *role, *options, *flags),
                env={**self.env, **in_the_cloud, "PYTHONUNBUFFERED": "1"},
                stdout=output,
                stderr=output,
            )
        try:
            eventually_sync(lambda: "--block" in log.read_text() or node.poll() is not None, timeout=120)
        except AssertionError:
            self.remove(number)
        return node.poll() is None

    def remove(self, number):
        """As a loss of power."""
        node = self.nodes.pop(number)
        node.kill()
        node.wait()

    def processes(self, number):
        node = self.nodes[number]
        return psutil.Process(node.pid).children(recursive=True) if node.poll() is None else []

    def driver(self, *args, number=0, program=sys.executable, **options):
        """A fresh interpreter, or another program, on a node, in which `ray.init()` finds this cluster."""
        init = psutil.Process(self.nodes[number].pid).children()[0].pid
        enter = ["nsenter", f"--target={init}", "--net", "--pid", "--mount", f"--wd={ROOT}"]
        env = {**self.env, "RAY_ADDRESS": self.address, **options.pop("env", {})}
        return subprocess.Popen([*enter, program, *map(str, args)], env=env, **options)


@contextlib.contextmanager
def ray_cluster(nodes=2, spare=1, env=None):
    """`nodes` running nodes, and `spare` more hosts to `add`."""
    with network(nodes + spare) as hosts, tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as directory:
        cluster = RayCluster(hosts, directory, env or {})
        try:
            for number in range(nodes):
                cluster.add(number)
            yield cluster
        finally:
            processes = [process for number in cluster.nodes for process in cluster.processes(number)]
            for number in list(cluster.nodes):
                cluster.remove(number)
            eventually_sync(lambda: not any(is_alive(process.pid) for process in processes))
