"""The keyword arguments of `start`, `connect` and `launch`, for type checkers and editors."""

import os
from collections.abc import Sequence
from typing import TypedDict

Directory = str | os.PathLike[str]


class ClientOptions(TypedDict, total=False):
    """These differ from one client to the next, so no variable or file sets them."""

    paths: Sequence[str] | None
    allow_pickle: bool
    hbm: int | str | None
    engine_timeout: float


class SharedOptions(TypedDict, total=False):
    token: str | None
    token_file: Directory | None
    fabric: str | None
    config: Directory | None


class ConnectOptions(ClientOptions, SharedOptions): ...


class LaunchOptions(SharedOptions, total=False):
    memory: int | str | None
    heap_limit: int | str | None
    spill_dir: Directory | None
    spill_limit: int | str | None
    full_timeout: float | None
    data_dir: Directory | None
    listen: str | None
    bulk_port: int | None
    encrypt: bool | None
    node_timeout: float | None
    rejoin_timeout: float | None
    drain_timeout: float | None
    metrics: int | str | None
    log_level: str | None


class StartOptions(ClientOptions, LaunchOptions, total=False):
    join: str | None
    node_name: str | None
