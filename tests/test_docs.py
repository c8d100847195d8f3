"""Checks the manual against the code: its commands, its Python, its API reference and its links.

A comment in a block says when the tests cannot run something as it stands: it "needs" data or hardware, or it takes
"minutes". A comment on a line of its own speaks for the rest of its block.
"""

import csv
import importlib
import inspect
import json
import re
import shlex
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pytest
from packaging.specifiers import SpecifierSet

from tests.commands import CHECKOUT, run
from tests.processes import succeed

README, TUTORIAL = CHECKOUT / "README.md", CHECKOUT / "docs/tutorial.md"
PAGES = [README, *sorted(CHECKOUT.glob("docs/**/*.md"))]
_PROGRAMS = {"python train.py": "train", "python eval.py": "eval", "robust-attention": "", "torchrun": "torchrun"}
_FILE = r"# (\w+\.(?:py|yaml))\n"  # A block that starts so is a file for the reader to save.
_ONE_STEP = "trainer.max_steps=1", "model.width=16", "model.depth=2", "suites.patch_corruption.samples=8"
# Enough to learn the digits well above chance, which is 10%.
_BRIEFLY = "trainer.max_epochs=3", "trainer.check_val_every_n_epoch=3", "model.depth=2", "data.workers=0"
_WELL_ABOVE_CHANCE = 25
_TASK_OF_PAGE = {"text.md": "wikitext103", "segmentation.md": "ade20k"}
# A word in a command, and the optional module that it takes.
_EXTRAS = {"optuna": "optuna", "joblib": "hydra_plugins.hydra_joblib_launcher", "ade20k": "mmseg", "wandb": "wandb"}


class Command(NamedTuple):
    words: list[str]
    needs_something: bool
    takes_minutes: bool


def commands(page):
    for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL):
        heading = ""
        for line in filter(None, block.splitlines()):
            if line.startswith("#"):
                heading += line
                continue
            comments = heading + line.partition(" # ")[2]
            needs = bool(re.search(r"\bneeds?\b", comments))
            program = next((one for one in _PROGRAMS if line.startswith(f"{one} ")), None)
            assert program or needs, f"{page.name} has a command that is not run, and does not say why: {line}"
            if program:
                words = shlex.split(_PROGRAMS[program] + line.removeprefix(program), comments=True)
                yield Command(words, needs, "minute" in comments)


def runnable(page):
    return [command for command in commands(page) if not command.needs_something]


def jobs(page):
    """Its `train` and `eval` commands, but for those that `follow_briefly` runs."""
    left = [command for command in commands(page) if command.needs_something or page not in (README, TUTORIAL)]
    return [command.words for command in left if command.words[0] in ("train", "eval")]


def snippets(page):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    return [block for block in blocks if not re.match(rf"# .*needs|{_FILE}", block)]


def pages_with(find):
    return [pytest.param(page, id=str(page.relative_to(CHECKOUT))) for page in PAGES if find(page)]


def save_files(page):
    """Puts into the working folder what a reader of the page has in theirs."""
    for name in ("examples", "train.py"):
        Path(name).symlink_to(CHECKOUT / name)
    for name, content in re.findall(rf"```\w+\n{_FILE}(.*?)```", page.read_text(), re.DOTALL):
        Path(name).write_text(content)


def follow_briefly(page, *overrides):
    """Runs a page's commands in order, with shorter training. Each of `overrides` replaces the page's own value."""
    save_files(page)
    replaced = tuple(override.partition("=")[0] + "=" for override in overrides)
    for words, _, _ in runnable(page):
        if words[0] == "train":
            words = [*(word for word in words if not word.startswith(replaced)), *_BRIEFLY, *overrides]
        elif words[0] == "tune":
            words += [*_BRIEFLY, *overrides]
        elif words[0] == "inspect":
            words += ["samples=2"]
        elif page is not README and words == ["report", "runs/final"]:
            words += ["--format", "markdown"]  # The README's report has drawn the plots, which are slow.
        run(*words)


def read_csv(file):
    return list(csv.DictReader(Path(file).read_text().splitlines()))


def test_the_readmes_variant_learns_and_is_compared_with_its_baselines():
    follow_briefly(README, "seed=0")

    rows = read_csv("report/report.csv")
    top1 = {(row["model"], row["suite"]): float(row["mean"]) for row in rows if row["metric"] == "top1"}
    assert {model for model, _ in top1} == {"gated", "softmax", "rpc"}
    for model in ("gated", "softmax", "rpc"):
        assert top1[model, "clean"] > _WELL_ABOVE_CHANCE
        assert top1[model, "cascade"] < top1[model, "clean"]
    assert "gated" in Path("report/report.html").read_text()


def test_the_tutorial_ends_in_its_table():
    one_cell = "suites.patch_corruption.shares=[0.2]", "suites.patch_corruption.fills=[noise]"
    follow_briefly(TUTORIAL, "seed=1", "trials=1", *one_cell)

    table = Path("report/table.tex").read_text()
    for name in ("Softmax", "Elliptical", "Clipped (ours)"):
        (row,) = (line for line in table.splitlines() if line.startswith(name))
        clean, _patches, attacked = (float(re.search(r"\d+\.\d", cell)[0]) for cell in row.split("&")[2:])
        assert clean > _WELL_ABOVE_CHANCE
        assert attacked < clean
    assert Path("report/table-differences.pdf").is_file()
    assert table.startswith(run("report", "supplement", "--table", "supplement/table.yaml", "--format", "latex"))


def list_jobs(command, words):
    """Composes a command as a sweep file, for which `train` also builds each job's task, suites and callbacks."""
    Path("sweep.yaml").write_text(json.dumps({"shared": [shlex.join(words)], "jobs": ["runs_root=runs"]}))
    return run(command, "sweep=sweep.yaml", "--cfg", "job")


@pytest.mark.parametrize("page", pages_with(jobs))
def test_a_pages_jobs_have_valid_options(page):
    """No data is read, so this also covers the commands that need some."""
    save_files(page)
    for command, *words in jobs(page):
        line = " ".join(words)
        if not all(find_spec(module) for extra, module in _EXTRAS.items() if extra in line):
            continue
        words = [word for word in words if word != "-m" and not word.startswith("seed=")]
        if "--" in line:
            assert run(command, *words)
        elif "hparams_search=" in line or "launcher=joblib" in line:  # Hydra's plug-ins cannot list their jobs.
            assert run(command, *words, "--cfg", "job")
        elif "sweep=" in line:
            words = [word for word in words if not word.startswith("attention=")]
            assert run(command, *words, "attention=softmax", "seed=0", "--cfg", "job")
        else:
            assert list_jobs(command, words)
        # `eval` checks a suite's options only once it has a checkpoint, so `train` checks them for it.
        if command == "eval" and "suites." in line:
            task = _TASK_OF_PAGE.get(page.name, "imagenet")
            suites = [word for word in words if word.startswith(("suite", "plugins="))]
            assert list_jobs("train", [f"task={task}", *suites])


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.parametrize("page", pages_with(runnable))
def test_a_pages_commands_succeed(page):
    save_files(page)
    for words, _, takes_minutes in runnable(page):
        if words[0] == "torchrun":
            subprocess.run([sys.executable, "-m", "torch.distributed.run", "--standalone", *words[1:]], check=True)
        else:
            succeed(*words, *(_ONE_STEP if words[0] in ("train", "tune") and takes_minutes else ()))


@pytest.mark.parametrize("page", pages_with(snippets))
def test_a_pages_python_runs(page):
    for snippet in snippets(page):
        exec(snippet, {})


def test_the_api_reference_has_every_public_name_with_its_arguments():
    text = (CHECKOUT / "docs/python.md").read_text().partition("## API reference")[2]
    sections = re.findall(r"^### `(.*?)`(.*?)(?=^### |\Z)", text, re.DOTALL | re.MULTILINE)
    assert len(sections) == 6
    for name, section in sections:
        module = importlib.import_module(name)
        assert [one for one in module.__all__ if not re.search(rf"`{one}[(`]", text)] == []
        for function, shown in re.findall(r"`(\w+)\((.*?)\)`", section):
            real = inspect.signature(getattr(module, function)).parameters
            for argument, default in re.findall(r"(\w+)(?:=(\(\)|[^,]+))?", shown):
                assert repr(real[argument].default) == default if default else argument in real


def test_the_readme_states_the_python_versions_that_pip_accepts():
    accepted = SpecifierSet(tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["requires-python"])
    first, *_, last = accepted.filter(f"3.{minor}" for minor in range(30))
    assert f"Python {first} to {last}" in README.read_text()


def test_every_link_leads_somewhere():
    broken = []
    for page in [*PAGES, CHECKOUT / "CHANGELOG.md"]:
        for path, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
