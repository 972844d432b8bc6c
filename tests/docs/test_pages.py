"""That links lead somewhere, and that no code block or example goes untested."""

import re
import subprocess

import pytest

from tests.support import ROOT
from tests.support.manual import PAGES, block, blocks

# What cannot run here, and why. These are only parsed.
NOT_RUN = {
    ("cluster.md", "srun"): "it needs Slurm",
    ("cluster.md", "--fabric rdma"): "it needs an RDMA card",
    ("verl.md", "$ streamq run"): "the job's settings are the reader's",
    ("verl.md", "StreamQ.memory=64GiB"): "the job's settings are the reader's",
    ("verl.md", "uv pip install"): "the script is the reader's",
    ("verl.md", "--message-queue"): "a whole veRL job needs accelerators",
}


def sources():
    return "\n".join(path.read_text() for path in ROOT.glob("tests/**/*.py"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_to_files_and_headings(name):
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", PAGES[name].read_text()):
        target = PAGES[name].parent / (path or name)
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


@pytest.mark.parametrize("name", PAGES)
def test_every_block_names_its_language(name):
    """Any other block would be passed over, and so go untested."""
    fences = re.findall(r"^ *```.*", PAGES[name].read_text(), re.M)
    assert [fence for fence in fences[::2] if not re.fullmatch(r"```\w+", fence)] == []


def test_every_block_has_a_test_or_a_reason():
    named = {block(*each) for each in [*re.findall(r'block\(\s*"([\w.-]+\.md)", "([^"]+)"', sources()), *NOT_RUN]}
    assert [(page, each.code[:70]) for page in PAGES for each in blocks(page) if each not in named] == []


@pytest.mark.parametrize(("page", "mark"), NOT_RUN)
def test_what_cannot_run_here_parses(page, mark):
    subprocess.run(["bash", "-n", "-c", block(page, mark).code], check=True)


def test_every_example_has_a_test():
    tests = sources()
    assert [path.name for path in ROOT.glob("examples/[!_]*") if path.name not in tests] == []
