"""Invariants, and an equality that tells 1 from 1.0 and True."""

import contextlib
import os
import socket
import struct
import threading

import numpy as np
import psutil
import torch


def check_accounts(stats):
    """Per task, every sample is acknowledged, dropped with a reason, or held; and memory is within its budget."""
    for stream in stats["streams"].values():
        for task in stream["tasks"].values():
            assert task["admitted"] == task["acked"] + sum(task["dropped"].values()) + task["held"]
            assert 0 <= task["held"] <= stream["samples"]
            # Before its first consumer, a task cannot tell ready from incomplete.
            assert task["incomplete"] + task["ready"] + task["leased"] in (task["held"], task["consumers"] and None)
    memory = stats["memory"]
    assert 0 <= memory["used_bytes"] <= memory["resident_bytes"] <= memory["budget_bytes"]


def _pooled(thread):
    return "AnyIO" in thread.name or thread.name == "streamq-copy"


def _is_for_logs(fd):
    """Mooncake brings a Go runtime, whose thread opens a socket for journald some time after the import, for good."""
    borrowed = socket.socket(fileno=fd)
    try:
        return (borrowed.family, borrowed.type) == (socket.AF_UNIX, socket.SOCK_DGRAM)
    finally:
        borrowed.detach()


def resources():
    """This process's threads, sockets and engines. Pooled threads are not a test's to end."""
    found = {("thread", thread.name, thread.ident) for thread in threading.enumerate() if not _pooled(thread)}
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if (target := os.readlink(f"/proc/self/fd/{fd}")).startswith("socket:") and not _is_for_logs(int(fd)):
                found.add(("descriptor", target))
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if "streamq-engine" in child.cmdline():
                found.add(("engine", child.pid))
    return found


def _bits(tensor):
    dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return dense.view(-1).view(torch.uint8).numpy().tobytes()


def assert_same(got, expected):
    """Equal in type, order, shape, dtype and every bit, at every depth."""
    if isinstance(expected, torch.Tensor):
        assert type(got) is torch.Tensor and not got.requires_grad
        assert (got.dtype, got.shape, _bits(got)) == (expected.dtype, expected.shape, _bits(expected))
        return
    assert type(got) is type(expected)
    if isinstance(expected, np.ndarray | np.generic):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        if expected.dtype == object:
            assert_same(list(got.flat), list(expected.flat))
        else:
            assert got.tobytes() == expected.tobytes()
    elif isinstance(expected, dict):
        assert_same(list(got.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, float | complex):
        assert struct.pack("dd", got.real, got.imag) == struct.pack("dd", expected.real, expected.imag)
    else:
        assert got == expected
