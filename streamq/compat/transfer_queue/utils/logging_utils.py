"""Loggers whose level `TQ_LOGGING_LEVEL` sets."""

from __future__ import annotations

import logging
import os


def get_logger(name: str | None, default_level: str = "WARNING") -> logging.Logger:
    log = logging.getLogger(name)
    log.setLevel(os.environ.get("TQ_LOGGING_LEVEL", default_level).upper())
    if not log.hasHandlers():
        log.addHandler(to_stderr := logging.StreamHandler())
        to_stderr.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    return log
