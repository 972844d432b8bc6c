"""Ray's own autoscaler starts and ends nodes.

`ray.cluster_utils.AutoscalingCluster` will not do: it begins by killing every Ray process on the machine, and its nodes
share one host, so they would share one store.
"""

import json

import pytest

from tests.ray.cluster import ray_cluster
from tests.ray.driver import Job
from tests.support import eventually_sync

programs = pytest.importorskip("tests.ray.programs", reason="it needs the ray extra")
_FULL, _EMPTY = 1, 2


def _config(cluster, directory):
    types = {
        f"node{number}": {
            "resources": {"CPU": 1, f"node{number}": 100},
            "node_config": {"number": number},
            "max_workers": min(number, 1),
        }
        for number in range(len(cluster.hosts))
    }
    provider = {
        "type": "external",
        "module": "tests.ray.provider.Provider",
        "directory": str(directory),
        "ips": [host.ip for host in cluster.hosts],
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
    }
    lists = "initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray"
    return {
        "cluster_name": "test",
        "provider": provider,
        "available_node_types": types,
        "head_node_type": "node0",
        "max_workers": 2,
        "idle_timeout_minutes": 0.1,
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{name}_commands": [] for name in lists},
    }


@pytest.mark.thorough
@pytest.mark.parametrize("version", [1, 2])
def test_it_ends_a_node_once_its_store_is_empty_and_not_before(tmp_path, version):
    from tests.ray.provider import Provider

    def up():
        """The cloud does what the autoscaler has asked."""
        wanted = {int(path.stem) for path in tmp_path.glob("*.up")}
        for number in cluster.nodes.keys() - wanted:
            cluster.remove(number)
        for number in wanted - cluster.nodes.keys():
            cluster.add(number)
        return wanted

    def until(condition):
        eventually_sync(
            condition, 120, explain=lambda: next(cluster.directory.rglob("monitor.log")).read_text()[-4000:]
        )

    env = {"RAY_enable_autoscaler_v2": str(version - 1), "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    with ray_cluster(nodes=0, spare=3, env=env) as cluster:
        (path := tmp_path / "config.json").write_text(json.dumps(config := _config(cluster, tmp_path)))
        head = {"ray-node-type": "head", "ray-user-node-type": "node0"}
        Provider(config["provider"], "test").create_node({"number": 0}, head, 1)
        cluster.add(0, f"--autoscaling-config={path}")
        with Job(cluster) as job:
            job(programs.launch, memory="32MiB", node_timeout=5)
            job(programs.submit, _FULL, programs.produce_blocking, "kept")
            until(lambda: _FULL in up())
            keys = job(programs.result)
            assert job(programs.nodes).keys() == {cluster.hosts[number].ip for number in (0, _FULL)}

            for _ in range(2):  # the full node has had no task for longer than this one
                job(programs.submit, _EMPTY, programs.attach_blocking)
                until(lambda: _EMPTY in up())
                assert job(programs.result) == cluster.hosts[_EMPTY].ip
                until(lambda: _EMPTY not in up())
                assert up() == {0, _FULL}

            assert job(programs.consume, None, "kept") == keys
            until(lambda: up() == {0})
            assert job(programs.lost_nodes) == 0
