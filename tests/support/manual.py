"""The manual's code blocks. A test names one by its page and a piece of its text, both as plain literals."""

import ast
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch

import streamq
from tests.support.processes import PYTHONPATH, ROOT

PAGES = {page.name: page for page in sorted([*ROOT.glob("README*.md"), *ROOT.glob("docs/*.md")])}
_FENCED = re.compile(r"^```(\w+)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.S | re.M)


class Block(NamedTuple):
    page: str
    language: str
    code: str
    output: str  # the text block that follows it

    def given(self, replacements):
        """With this machine's addresses, paths and sizes in place of the reader's."""
        code = self.code
        for old, new in replacements.items():
            assert old in code, old
            code = code.replace(old, str(new))
        return self._replace(code=code)

    def start(self, **names):
        """Its variables; and a coroutine, if it awaits."""
        names = {"streamq": streamq, "torch": torch, **names}
        return names, eval(compile(self.code, self.page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)

    async def run(self, **names):
        names, running = self.start(**names)
        if inspect.iscoroutine(running):
            await running
        return names

    def shell(self, *prefix, **options):
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        options = {"env": {**os.environ, "PATH": path, "PYTHONPATH": PYTHONPATH}, "text": True, **options}
        return subprocess.Popen([*prefix, "bash", "-ec", self.code], **options)


def blocks(page):
    return [Block(page, *found) for found in _FENCED.findall(PAGES[page].read_text()) if found[0] != "text"]


def block(page, mark):
    [found] = [each for each in blocks(page) if mark in each.code]
    return found
