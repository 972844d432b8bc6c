"""Starts `python -m verl.trainer.main_ppo` on a Ray cluster of its own, and ends all of it afterwards."""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from . import nodes, variants
from .processes import running
from .results import Results

SWITCH = [sys.executable, "-m", "streamq", "run", "--"]  # all that it takes to put veRL on streamq

_ENVIRONMENT = {
    "VERL_PLATFORM": "cpu",
    "VERL_ENGINE_DEVICE": "cuda",  # this only picks the engine's class: veRL's own FSDP2 engine runs on a CPU mesh
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "TQ_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "PYTHONUNBUFFERED": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    # Ray is told of more CPUs than there are, so it must not start a worker for each.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
# On a loaded machine, Ray's workers must not yield to everything else, and nothing is dead for being slow.
PATIENCE = {
    "RAY_worker_niceness": "0",
    "RAY_worker_register_timeout_seconds": "600",
    "RAY_raylet_start_wait_time_s": "300",
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_health_check_failure_threshold": "100",
    "RAY_memory_monitor_refresh_ms": "0",
    "TQ_STORAGE_HANDSHAKE_TIMEOUT": "300",
    "TQ_STORAGE_HANDSHAKE_MAX_RETRIES": "300",
    "TQ_DATA_UPDATE_RESPONSE_TIMEOUT": "300",
}


@contextlib.contextmanager
def started(
    run: Results, inputs: Path, names: Sequence[str], overrides: Sequence[str], on_streamq: bool
) -> Iterator[subprocess.Popen[bytes]]:
    """The job's process. `inputs` has what prepare.py wrote, `names` are variants, and `overrides` go to Hydra."""
    run.folder.mkdir()
    with contextlib.ExitStack() as stack:
        # Ray's sockets go here, and a socket's path must be short.
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp"))
        environment = _environment(run, names) | {"RAY_TMPDIR": scratch}
        cluster = stack.enter_context(nodes.two(environment, run.log)) if "two_nodes" in names else nodes.ONE
        settings = variants.settings(names, on_streamq) | _paths(run, inputs) | cluster.settings
        arguments = [*(f"{name}={for_hydra(value)}" for name, value in settings.items()), *overrides]
        command = [*(SWITCH if on_streamq else []), sys.executable, "-m", "verl.trainer.main_ppo", *arguments]
        yield stack.enter_context(running([*cluster.prefix, *command], environment | cluster.environment, run.log))


def _environment(run: Results, names: Sequence[str]) -> dict[str, str]:
    plugins = ["verl_cpu.plugin", *(plugin for name in names for plugin in variants.VARIANTS[name].plugins)]
    return {
        **os.environ,
        **_ENVIRONMENT,
        **PATIENCE,
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])),
        "VERL_USE_EXTERNAL_MODULES": ",".join(plugins),
        "VERL_FILE_LOGGER_PATH": str(run.folder / "metrics.jsonl"),
        "HF_DATASETS_CACHE": str(run.folder / "cache"),
    }


def _paths(run: Results, inputs: Path) -> dict[str, Path]:
    return {
        "actor_rollout_ref.model.path": inputs / "model",
        "data.train_files": inputs / "train.parquet",
        "data.val_files": inputs / "val.parquet",
        "trainer.default_local_dir": run.folder / "checkpoints",
        "trainer.rollout_data_dir": run.folder / "rollouts",
        "hydra.run.dir": run.folder / "hydra",
    }


def for_hydra(value: Any) -> str:
    """Hydra would parse a bare path's commas and brackets."""
    return "'{}'".format(str(value).replace("'", r"\'")) if isinstance(value, Path) else str(value)
