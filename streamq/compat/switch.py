"""Makes `import transfer_queue` give the drop-in, in a command and in its Ray workers. It imports no torch.

The command's own processes get a folder on `PYTHONPATH`. That would not reach the workers of a running cluster, whose
streamq may also be at another path, so a hook adds a worker set-up function to the job's runtime environment. A worker
that cannot run that function fails, rather than going on with TransferQueue.
"""

from __future__ import annotations

import importlib
import os
import pkgutil
import sys
from collections.abc import Mapping, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from streamq.compat import settings
from streamq.compat.unoffered import missing_import
from streamq.errors import UsageError

DROP_IN = "streamq.compat.transfer_queue"
_SWITCH = "STREAMQ_SWITCH"  # the modules to replace, with commas between
_REPLACEMENTS = {
    "transfer_queue": DROP_IN,
    "verl.experimental.fully_async_policy.message_queue": "streamq.integrations.verl.message_queue",
}
_SUBMODULES = (  # whose names the drop-in has at its top
    "client", "interface", "metadata", "storage", "sampler", "sampler.base", "sampler.grpo_group_n_sampler",
    "sampler.rank_aware_sampler", "sampler.sequential_sampler",
)  # fmt: skip
_UTILS = ("utils", "utils.common", "utils.logging_utils")
_LOADERS = ("dataloader", "dataloader.streaming_dataloader", "dataloader.streaming_dataset")
_SHIM = os.path.join(os.path.dirname(os.path.abspath(__file__)), "shim")
_RAY_HOOK, _RAY_UV = "RAY_RUNTIME_ENV_HOOK", "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
SUBMIT_HOOK = "RAY_JOB_SUBMIT_HOOK"
_HOOKS = {_RAY_HOOK: f"{__name__}.add_to_runtime_env", SUBMIT_HOOK: "streamq.compat.submission.on_submit"}
_SETUP, _NEXT_SETUP = "worker_process_setup_hook", "_STREAMQ_NEXT_SETUP_HOOK"


def environment(command: Sequence[str], inherited: Mapping[str, str], message_queue: bool) -> dict[str, str]:
    """The variables that switch a command. Raises if Ray would not pass the switch on to its workers."""
    _refuse_ray_client(*command, inherited.get("RAY_ADDRESS", ""))
    _refuse_uv_hook(inherited)
    settings.variables()  # a bad option stops the command here, and not somewhere in its workers
    return {
        _SWITCH: ",".join(_REPLACEMENTS) if message_queue else "transfer_queue",
        "PYTHONPATH": _with_shim(inherited.get("PYTHONPATH")),
        _RAY_UV: "0",
        **_with_hooks(inherited),
    }


def _refuse_ray_client(*texts: str) -> None:
    if any("ray://" in text for text in texts):
        raise UsageError("the switch cannot reach workers through a ray:// address: use `ray job submit` with http://")


def _refuse_uv_hook(variables: Mapping[str, str]) -> None:
    """Under `uv run`, Ray would call its own hook in the place of ours. veRL turns that one off too."""
    if variables.get(_RAY_UV, "0").lower() in ("1", "true"):
        raise UsageError(
            f"with {_RAY_UV} set, Ray would leave its workers on TransferQueue: unset it, and give the `uv run` "
            "command as the runtime environment's py_executable"
        )


def _with_hooks(inherited: Mapping[str, str]) -> dict[str, str]:
    theirs = {next_hook(name): inherited[name] for name, ours in _HOOKS.items() if inherited.get(name, ours) != ours}
    return _HOOKS | theirs


def next_hook(variable: str) -> str:
    """The variable that keeps the user's own value of one of Ray's."""
    return f"_STREAMQ_NEXT_{variable}"


def replaces_message_queue() -> bool:
    return "," in os.environ.get(_SWITCH, "")


def is_active() -> bool:
    return any(isinstance(finder, _Replacer) for finder in sys.meta_path)


def activate() -> None:
    """Switch this process, and those that it starts."""
    # A launch script may have set these since `streamq run` checked them.
    _refuse_ray_client(os.environ.get("RAY_ADDRESS", ""))
    _refuse_uv_hook(os.environ)
    loaded = sys.modules.get("transfer_queue")
    if loaded is not None and loaded.__name__ != DROP_IN:
        raise UsageError(
            f"this process has imported TransferQueue itself, from {loaded.__file__}, so the job would be half on "
            "each: the command must keep the start of the PYTHONPATH that `streamq run` gives it"
        )
    if not is_active():
        sys.meta_path.insert(0, _Replacer(os.environ.get(_SWITCH, "transfer_queue").split(",")))
    os.environ["PYTHONPATH"] = _with_shim(os.environ.get("PYTHONPATH"))
    # A launch script may have changed the hook. `check_job` would not see that, as veRL's driver never calls `init`.
    os.environ.update(_with_hooks(os.environ))


def add_to_runtime_env(runtime_env: Mapping[str, Any] | None) -> dict[str, Any]:
    """Ray calls this in `ray.init`. The job's own hooks still run."""
    activate()
    if name := os.environ.get(next_hook(_RAY_HOOK)):
        runtime_env = pkgutil.resolve_name(name)(runtime_env)
    changed = dict(runtime_env or {})
    variables = settings.variables() | {name: os.environ[name] for name in [_SWITCH] if name in os.environ}
    variables[_RAY_UV] = "0"  # a running cluster may have it on, and its workers check it too
    variables = changed["env_vars"] = {**variables, **(changed.get("env_vars") or {})}
    theirs, changed[_SETUP] = changed.get(_SETUP), f"{__name__}.set_up_worker"
    if callable(theirs):

        def set_up_both() -> None:
            set_up_worker()
            theirs()

        changed[_SETUP] = set_up_both
    elif theirs and theirs != changed[_SETUP]:
        variables[_NEXT_SETUP] = theirs
        variables.pop("__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR", None)  # where `ray job submit` has copied theirs
    return changed


def set_up_worker() -> None:
    activate()
    os.environ[settings.IN_WORKER] = "1"
    if name := os.environ.get(_NEXT_SETUP):
        pkgutil.resolve_name(name)()


def check_job() -> None:
    """Raise if this process is switched and its Ray job's workers are not."""
    if is_active() and _SWITCH not in sys.modules["ray"].get_runtime_context().runtime_env.get("env_vars", {}):
        raise UsageError(
            "this process is on streamq, but its Ray job was started without the switch, so its workers would be on "
            f"TransferQueue: start the driver with `streamq run`, and leave {_RAY_HOOK} as that sets it"
        )


def _with_shim(path: str | None) -> str:
    return os.pathsep.join([_SHIM, *(entry for entry in (path or "").split(os.pathsep) if path and entry != _SHIM)])


class _Replacer(MetaPathFinder, Loader):
    def __init__(self, names: Sequence[str]) -> None:
        self._targets = {name: target for name, target in _REPLACEMENTS.items() if name in names}
        self._targets.update({f"transfer_queue.{name}": DROP_IN for name in _SUBMODULES})
        self._targets.update({f"transfer_queue.{name}": f"{DROP_IN}.{name}" for name in _UTILS})
        self._targets.update({f"transfer_queue.{name}": f"{DROP_IN}.dataloader" for name in _LOADERS})

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if fullname in self._targets:
            return ModuleSpec(fullname, self, is_package=True)
        package, _, name = fullname.rpartition(".")
        if package == DROP_IN and name[:1].isupper() and (error := missing_import(name)):
            raise error  # `from ... import` looks for a submodule once it has found no attribute
        if fullname.startswith("transfer_queue."):
            raise missing_import(fullname.partition(".")[2]) or ModuleNotFoundError(f"No module named {fullname!r}")
        return None

    def exec_module(self, module: ModuleType) -> None:
        target = importlib.import_module(self._targets[module.__name__])
        if module.__name__.removeprefix("transfer_queue.") in (*_SUBMODULES, *_LOADERS):
            vars(module).update({name: getattr(target, name) for name in target.__all__})
        else:
            sys.modules[module.__name__] = target
