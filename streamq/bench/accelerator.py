"""The device under test, through torch alone, so that the baselines owe nothing to streamq."""

import argparse
import contextlib
import importlib
import re
from typing import Any

import torch


def present(name: str) -> str:
    """For argparse: the device's full name."""
    if not re.fullmatch(r"cpu|(npu|cuda)(:\d+)?", name):
        raise argparse.ArgumentTypeError(f"{name!r} is not cpu, npu:N or cuda:N")
    if found := name if name == "cpu" else find(name):
        return found
    raise argparse.ArgumentTypeError(f"there is no {name}")


def find(*names: str) -> str | None:
    """The first of these cards that is present."""
    for kind, _, index in (name.partition(":") for name in names):
        with contextlib.suppress(ImportError):
            if int(index or 0) < _module(kind).device_count():
                return f"{kind}:{index or 0}"
    return None


def select(name: str) -> torch.device:
    if name != "cpu":
        _module(name.partition(":")[0]).set_device(name)
    return torch.device(name)


def model(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else _module(device.type).get_device_name(device)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        _module(device.type).synchronize(device)


def _module(kind: str) -> Any:
    if kind == "npu":
        importlib.import_module("torch_npu")
    return getattr(torch, kind)
