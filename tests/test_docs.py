"""Runs the manual's commands as they are written, page by page, but for those that say what they need or take."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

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


def snippets(page):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    return [block for block in blocks if not re.match(r"# .*needs", block)]


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda page: page.name)
def test_a_pages_python_prints_its_result(page, capsys):
    for snippet in snippets(page):
        exec(snippet, {})
        assert capsys.readouterr().out


def test_the_readme_states_the_python_versions_that_pip_accepts():
    accepted = SpecifierSet(tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["requires-python"])
    first, *_, last = accepted.filter(f"3.{minor}" for minor in range(30))
    assert f"Python {first} to {last}" in PAGES[0].read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings]
