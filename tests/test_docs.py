"""Runs the manual's commands as they are written, page by page, but for those that say what they need or take."""

import re
import shlex
from pathlib import Path

import pytest

from tests.commands import CHECKOUT
from tests.processes import succeed

PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
_PROGRAMS = {"python train.py": "train", "python eval.py": "eval", "robust-attention": ""}


def commands(page):
    for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL):
        for line in block.splitlines():
            if re.search(r"# .*(needs|minute)", line):
                if line.startswith("#"):  # It speaks for the rest of its block.
                    break
                continue
            for program, command in _PROGRAMS.items():
                if line.startswith(f"{program} "):
                    yield shlex.split(command + line.removeprefix(program), comments=True)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if any(commands(page))], ids=lambda page: page.name)
def test_a_pages_commands_succeed(page):
    Path("examples").symlink_to(CHECKOUT / "examples")
    for words in commands(page):
        assert succeed(*words), words


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings]
