"""Records the system calls that change the disk, and rebuilds what a crash after each of them could leave."""

import os
import shutil
import threading
import time
from typing import NamedTuple


class Step(NamedTuple):
    kind: str
    path: str
    args: tuple = ()


class Recorder:
    """Stands in for the `os` module in `streamq.tiers.diskio`. Its syncs are only noted."""

    def __init__(self, root):
        self.steps = []
        self._root = root
        self._paths = {}
        self._lock = threading.Lock()

    def __getattr__(self, name):
        return getattr(os, name)

    def note(self, kind, path="", *args):
        self.steps.append(Step(kind, path and os.path.relpath(path, self._root), args))

    def open(self, path, flags, mode=0o777):
        with self._lock:
            fd = os.open(path, flags, mode)
            self._paths[fd] = path
            if flags & os.O_CREAT:
                self.note("create", path)
        return fd

    def pwritev(self, fd, buffers, at):
        if self._paths[fd].endswith(".new"):
            time.sleep(0.003)  # so that puts arrive in the middle of a compaction
        with self._lock:
            done = os.pwritev(fd, buffers, at)
            self.note("write", self._paths[fd], at, b"".join(buffers)[:done])
        return done

    def fdatasync(self, fd):
        self.note("sync", self._paths[fd])

    def fsync(self, fd):
        self.note("sync_directory", self._paths[fd])

    def mkdir(self, path):
        with self._lock:
            os.mkdir(path)
            self.note("mkdir", path)

    def unlink(self, path):
        with self._lock:
            os.unlink(path)
            self.note("unlink", path)

    def replace(self, source, path):
        with self._lock:
            os.replace(source, path)
            self.note("rename", path, os.path.relpath(source, self._root))


class _File:
    def __init__(self):
        self.synced = b""
        self.writes = []

    def content(self, fate):
        """`fate` says what became of the writes since the last sync."""
        data = bytearray(self.synced)
        for index, (at, written) in enumerate([] if fate == "dropped" else self.writes, 1):
            half = len(written) // 2
            if index == len(self.writes):
                written = {"kept": written, "cut": written[:half], "holed": bytes(half) + written[half:]}[fate]
            data.extend(bytes(max(0, at - len(data))))
            data[at : at + len(written)] = written
        return bytes(data)


_NAME_CHANGES = {"create", "mkdir", "rename", "unlink"}
_CRASHES = [  # the fate of unsynced writes, and the kinds of unsynced change to a directory that survive
    ("dropped", set()),
    ("kept", _NAME_CHANGES),
    ("dropped", _NAME_CHANGES),
    ("cut", _NAME_CHANGES),
    ("holed", _NAME_CHANGES),
    ("kept", {"unlink"}),
    ("kept", {"rename"}),
]


def crash_states(steps):
    """Yields how many "returned" notes there were so far, and a tree of path to bytes (None for a directory)."""
    names, synced, unsynced, returned = {}, {}, [], 0
    for step in steps:
        change = {}
        if step.kind == "returned":
            returned += 1
        elif step.kind == "write":
            names[step.path].writes.append(step.args)
        elif step.kind == "sync":
            file = names[step.path]
            file.synced, file.writes = file.content("kept"), []
        elif step.kind == "sync_directory":
            for entry in [entry for entry in unsynced if entry[0] == step.path]:
                synced.update(entry[2])
                unsynced.remove(entry)
        elif step.kind == "rename":
            change = {step.path: names[step.args[0]], step.args[0]: None}
        else:
            change = {step.path: {"create": _File(), "mkdir": "directory", "unlink": None}[step.kind]}
        if change:
            names.update(change)
            unsynced.append((os.path.dirname(step.path) or ".", step.kind, change))
        for fate, survivors in _CRASHES:
            tree = dict(synced)
            for _, kind, change in unsynced:
                tree.update(change if kind in survivors else {})
            tree = {path: node for path, node in tree.items() if node and tree.get(path.split("/")[0])}
            yield returned, {path: None if node == "directory" else node.content(fate) for path, node in tree.items()}


def rebuild(root, tree):
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir()
    for path, data in sorted(tree.items()):
        (root / path).mkdir() if data is None else (root / path).write_bytes(data)
