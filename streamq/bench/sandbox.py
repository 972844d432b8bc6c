"""Namespaces for a system under test.

Ray and TransferQueue probe outside addresses and listen on every interface, so they get a network with only loopback.
They also start daemons, so they get a PID namespace: the kernel ends all of it when its first process ends.
"""

import os
import subprocess
import sys

from streamq.bench import machine

_UNSHARE = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
# The shell stays as process 1, which reaps orphans.
_INIT = ["sh", "-c", 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && "$@"; exit $?', "sh"]


class NotIsolated(Exception):
    def __init__(self) -> None:
        super().__init__(
            "a peer runs only in a network namespace, which takes `unshare`, `ip`, and root or user namespaces"
        )


def command_prefix() -> list[str]:
    """What to put before a command to run it in fresh namespaces; empty if this host allows none."""
    for as_user in ([], ["--map-root-user"]):
        prefix = [*_UNSHARE, *as_user, *_INIT]
        try:
            subprocess.run([*prefix, "true"], capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError):
            continue
        return prefix
    return []


def require_loopback_only() -> None:
    if [line.split()[0] for line in machine.ip("link show up").splitlines()] != ["lo"]:
        raise NotIsolated


if __name__ == "__main__":
    if not (prefix := command_prefix()):
        sys.exit("this host allows no namespaces")
    os.execvp(prefix[0], [*prefix, *sys.argv[1:]])
