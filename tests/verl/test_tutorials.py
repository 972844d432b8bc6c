"""The tutorials and the key-value recipe in TransferQueue's wheel, unchanged, under `streamq run`."""

import sys
from importlib.metadata import distribution

from tests.support import python

PROGRAMS = [
    "tutorial/01_core_components.py",
    "tutorial/02_kv_interface.py",
    "tutorial/03_metadata_concepts.py",
    "tutorial/04_understanding_controller.py",
    "recipe/simple_use_case/single_controller_demo.py --rollout-agent-num-workers=1",
    "tutorial/06_streaming_dataloader.py",
    "tutorial/05_custom_sampler.py",
]
# They share a process, which imports torch once. Sleeps that stand for a model are cut short. The loader's tutorial
# has six tasks, which would each import torch in a worker, so they run here in turn.
RUNNER = """
import runpy, sys, time, types, ray, transfer_queue

sleep = time.sleep
time.sleep = lambda seconds: sleep(min(seconds, 0.05))
for command in sys.argv[1:]:
    sys.argv = command.split("\\n")
    if "dataloader" in command:
        ray.remote = lambda **_: lambda task: types.SimpleNamespace(remote=lambda **given: ray.put(task(**given)))
    runpy.run_path(sys.argv[0], run_name="__main__")
    transfer_queue.close()
    print("ended on", transfer_queue.__name__)
"""


def test_they_run_but_for_the_one_with_its_own_sampler(cluster, shared_address):
    wheel = distribution("transferqueue")
    commands = ["\n".join([str(wheel.locate_file(path)), *options]) for path, *options in map(str.split, PROGRAMS)]
    variables = {**cluster, "STREAMQ_ADDRESS": shared_address}
    done = python("-m", "streamq", "run", "--", sys.executable, "-c", RUNNER, *commands, env=variables)
    assert done.stdout.count("ended on streamq.compat.transfer_queue") == len(PROGRAMS) - 1, done.stderr
    assert "others stay with the storage backend" in done.stderr
