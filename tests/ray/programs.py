"""What the tests run in a job's driver and in its workers."""

import asyncio
import contextlib
import functools
import inspect
import multiprocessing
import os
import signal
import time

import psutil
import pytest
import ray
from ray.core.generated import autoscaler_pb2

import streamq
from streamq.client.connection.ray_discovery import job_name, supervisor_of
from streamq.config.options import EngineOptions
from streamq.inner.ray_cluster.actors import Setup, create
from streamq.integrations import ray as on_ray
from tests.support import drain, eventually, fill

MiB = 1 << 20
launched, submitted = [], []


class Worker:
    async def run(self, function, *args, **options):
        result = function(*args, **options)
        return await result if inspect.iscoroutine(result) else result


@functools.cache
def worker(number):
    """It takes its node's only CPU."""
    return ray.remote(Worker).options(num_cpus=1, resources={f"node{number}": 1}).remote()


async def on(number, function, *args, **options):
    return await worker(number).run.remote(function, *args, **options)


def node_of(client):
    """The address of the node that a client is attached to, or None if it goes over TCP."""
    return client.node and client.node.partition("/")[0]


async def attach(address=None, **options):
    async with streamq.connect(address, **options) as sq:
        await sq.stats()
        return node_of(sq)


def attach_blocking():
    with streamq.sync.connect() as sq:
        return node_of(sq._twin)


def attach_in_a_fork():
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=lambda: theirs.send(attach_blocking()))
    child.start()
    theirs.close()
    child.join()
    return ours.recv()


async def produce(address, name, count=8, nbytes=MiB, **options):
    async with streamq.connect(address) as sq:
        stream = await sq.stream(name, **options)
        keys = await fill(stream, count, nbytes)
        await stream.finish()
        return keys


async def consume(address, name):
    async with streamq.connect(address) as sq:
        return await drain(await sq.stream(name))


async def one_host_program(start, there, **options):
    """It hands its workers the address, as a program on one host does."""
    await on(there, os.getpid)  # so that the wait for a batch is not one for the worker's start
    async with start(memory="32MiB", **options) as sq:
        stream = await sq.stream("rollouts", tasks=["default"])
        written, read = await asyncio.gather(on(there, produce, sq.address, "rollouts", 48), drain(stream))
        assert read == written
        return len(read)


async def as_in_the_manual(starting, connecting):
    async def elsewhere():
        return await on(1, _connected_node, connecting)

    starting = starting.given({"32GiB": "32MiB", "...": "node = await elsewhere()"})
    return (await starting.run(elsewhere=elsewhere))["node"]


async def _connected_node(connecting):
    return (await connecting.given({"...": "node = node_of(sq)"}).run(node_of=node_of))["node"]


def start_on_ray(**options):
    return on_ray.start(**options)


async def nodes():
    async with streamq.connect() as sq:
        return {name.partition("/")[0]: stats for name, stats in (await sq.stats())["cluster"]["nodes"].items()}


async def lost_nodes():
    async with streamq.connect() as sq:
        return (await sq.stats())["cluster"]["lost_nodes"]


def launch(**options):
    launched.append(cluster := on_ray.launch(**options))
    return cluster.started_here, cluster.tcp_address


def stop():
    launched[0].stop()
    return on_ray.is_running()


async def launch_everywhere(**options):
    return await asyncio.gather(*(on(number, launch, **options) for number in (0, 1)))


def key():
    return ray.get(supervisor_of(job_name()).directions.remote(None, None, 30)).key


def what_ray_shows():
    return repr([ray._private.state.actors(), ray.nodes(), ray.get_runtime_context().runtime_env, ray.timeline()])


def submit(number, function, *args):
    """The task needs the node's only CPU."""
    submitted.append(ray.remote(function).options(num_cpus=1, resources={f"node{number}": 1}).remote(*args))


def result():
    return ray.get(submitted.pop())


def in_a_task(number, function, *args):
    submit(number, function, *args)
    return result()


def produce_blocking(name):
    return asyncio.run(produce(None, name))


def _as_the_autoscaler_sees(ip):
    time.sleep(0.2)  # it is polled
    reply = autoscaler_pb2.GetClusterResourceStateReply.FromString(_gcs().get_cluster_resource_state())
    return next(node for node in reply.cluster_resource_state.node_states if node.node_ip_address == ip)


def _gcs():
    return ray._private.worker.global_worker.gcs_client


def status(ip):
    return autoscaler_pb2.NodeStatus.Name(_as_the_autoscaler_sees(ip).status)


def preempt(ip):
    """Ray ends the node once nothing runs there."""
    node, deadline_ms = _as_the_autoscaler_sees(ip).node_id.hex(), int(1000 * (time.time() + 300))
    assert _gcs().drain_node(node, autoscaler_pb2.DRAIN_NODE_REASON_PREEMPTION, "a test", deadline_ms)[0]


def npus_seen_by_a_store(fabric):
    class Probe:
        def __init__(self, setup):
            pass

        async def look(self):
            return os.environ["ASCEND_RT_VISIBLE_DEVICES"]

    setup = Setup(EngineOptions.parse(listen="tcp://127.0.0.1:0", token="unused", fabric=fabric), None)
    probe = create(Probe, ray.get_runtime_context().get_node_id(), setup)
    return ray.get(probe.look.remote())


def kill(pid, whom):
    """The engine, or the actor that keeps it."""
    os.kill(pid if whom == "engine" else psutil.Process(pid).ppid(), signal.SIGKILL)


async def outlive(number, ip, whom):
    """Clients that were connected before go on, over shared memory and over TCP, and so does a durable stream."""
    name = f"{whom}-{number}"
    async with streamq.connect() as near, streamq.connect(paths=["tcp"]) as far:
        keys, pid = await on(number, produce, None, name, durable=True), (await nodes())[ip]["pid"]
        await on(number, kill, pid, whom)

        async def restarted():
            with contextlib.suppress(streamq.EngineUnavailable):
                found = await nodes()
                return len(found) == 2 and found.get(ip, {"pid": pid})["pid"] != pid

        await eventually(restarted, 60)
        assert await drain(await far.stream(name)) == keys
        assert (await near.stats())["streams"][name]
        return await on(number, attach)


def start_blocking_for_good(**options):
    global blocks
    blocks = contextlib.ExitStack()
    stream = blocks.enter_context(on_ray.start_sync(allow_pickle=True, **options)).stream("s", keep=True)
    stream.put("k", {"pickled": range(3)})
    return stream.get(["k"])["pickled"]


def start_blocking():
    with on_ray.start_sync():
        pass


async def failure_of(function, *args, **options):
    with pytest.raises(streamq.StreamqError) as caught:
        result = function(*args, **options)
        await result if inspect.iscoroutine(result) else result
    return f"{caught.typename}: {caught.value}"


def die():
    os.kill(os.getpid(), signal.SIGKILL)


async def cancel_a_start():
    """Returns whether the job then has an engine."""
    starting = asyncio.ensure_future(on_ray.start(memory="16MiB").__aenter__())
    await asyncio.sleep(0)
    starting.cancel()
    await asyncio.wait([starting])
    assert starting.cancelled()
    return on_ray.is_running()
