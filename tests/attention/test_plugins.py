import shutil
from pathlib import Path

import pytest

from robust_attention import load_model
from robust_attention.errors import UserError
from tests.commands import CHECKOUT, TINY, TINY_LM, TINY_SEGMENTER, mistake, records, run, run_process, suites
from tests.layouts import corpus, scene_folders

SHORT = *TINY, "trainer.max_steps=2"
GATED = "plugins=gated.py", "attention=gated"


@pytest.fixture(autouse=True)
def _examples():
    shutil.copytree(CHECKOUT / "examples", ".", dirs_exist_ok=True)


def edit(name, old, new):
    assert old in Path(name).read_text()
    Path(name).write_text(Path(name).read_text().replace(old, new))


def test_one_file_trains_on_text_and_scenes_and_in_a_sweep():
    run("train", *TINY_LM, *GATED, f"data.root={corpus(Path('text'))}", "trainer.max_steps=2")
    run("train", *TINY_SEGMENTER, *GATED, f"data.root={scene_folders(Path('ade'))}", "trainer.max_steps=2")
    run("train", "-m", *SHORT, *GATED, "attention.temperature=1,2")
    assert len(list(Path("runs").glob("*/gated-*/seed0/results.json"))) == 4


@pytest.mark.slow
@pytest.mark.long
def test_every_rank_and_worker_knows_the_plug_ins():
    words = (
        *SHORT,
        "attention=gated",
        "plugins=[gated.py,faded.py]",
        "suite=faded",
        "trainer.devices=2",
        "data.workers=1",
    )
    run_process("train", *words, run_dir="run")
    assert suites("run")["faded"]["samples"] == 359


def test_a_checkpoint_names_its_plug_in_and_never_runs_it(forget_plugins):
    assert "gated.py" in run("train", *SHORT, *GATED, run_dir="run").splitlines()[-1]
    forget_plugins()
    assert "add plugins=<path to gated.py>" in mistake("eval", checkpoint="run")
    with pytest.raises(UserError, match="never runs code by itself"):
        load_model("run")
    assert "gated" in run("report", "run")
    assert load_model("run", plugins="gated.py").network.plan.name == "gated"


def test_scores_of_edited_code_stand_apart(forget_plugins, capsys):
    run("train", *SHORT, *GATED, run_dir="run")
    edit("gated.py", ".sigmoid()", ".tanh()")
    forget_plugins()
    assert "1 scored" in run("eval", "plugins=gated.py", checkpoint="run")
    assert "The code has changed since" in capsys.readouterr().err
    assert ["edited_variant" in one["protocol"] for one in records("run")] == [False, True]


def test_a_suites_options_and_code_keep_its_scores_apart(forget_plugins, trained_run):
    def score(*words):
        return run("eval", "plugins=faded.py", "suite=faded", *words, checkpoint=trained_run, run_dir="scores")

    assert ["1 scored" in score(*words) for words in ([], [], ["suites.faded.share=0.5"])] == [True, False, True]
    edit("faded.py", "colours.mean(0)", "0 * colours")
    forget_plugins()
    score()
    first, _, black = (one["metrics"]["top1"] for one in records("scores"))
    assert black < 20 < first
    assert "no option 'shares'" in mistake(
        "eval", "plugins=faded.py", "suite=faded", "suites.faded.shares=1", checkpoint=trained_run
    )


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("gated.py", "import math", "import maths", "gated.py fails to import, at line 7 (ModuleNotFoundError"),
        ("gated.py", "import math", "import (", "gated.py fails to import (SyntaxError"),
        ("gated.py", '"gated"', '"rpc"', "conf/attention/rpc.yaml would set the options of yours"),
        ("gated.py", "temperature: float = 1.0", "**options", "name each option"),
        ("faded.py", "@dataclass(frozen=True, kw_only=True)", "", "need @dataclass"),
    ],
)
def test_a_broken_plug_in_is_named(file, old, new, message):
    edit(file, old, new)
    assert message in mistake("train", *SHORT, plugins=file)


def test_a_plug_in_takes_a_built_in_suites_name_with_a_notice(trained_run, capsys):
    edit("faded.py", 'suite("faded")', 'suite("pgd")')
    run("eval", "suites.pgd.samples=4", checkpoint=trained_run, plugins="faded.py", suite="pgd", run_dir="run")
    assert "'pgd' is your own suite here" in capsys.readouterr().err
    assert list(suites("run")["pgd"]["cells"]) == ["faded"]


def test_a_plug_in_that_changes_the_default_of_samples_keeps_its_check():
    edit("faded.py", "    share: float = 1.0", "    share: float = 1.0\n    samples: int | None = 100")
    words = "plugins=faded.py", "suite=faded", "suites.faded.samples=-5"
    assert "suites.faded.samples is -5" in mistake("train", *SHORT, *words)


def test_an_error_in_a_variants_constructor_is_one_line():
    assert "gated.py fails at line 21 (ValueError" in mistake("train", *SHORT, *GATED, "attention.temperature=0")


def test_cells_of_one_file_never_share_a_score(trained_run):
    Path("dim.py").write_text(
        "from robust_attention import register_suite\n"
        "from robust_attention.robustness.suites import ImageSuite\n"
        "for name, levels in (('same', [1]), ('black', [0]), ('both', [0, 1]), ('floats', [0.5])):\n"
        "    @register_suite(name)\n"
        "    class Dim(ImageSuite):\n"
        "        def trials(self, subject, levels=levels):\n"
        "            cells = [self.validation_cell(subject, 'all', distort=lambda x, _, n=n: n * x) for n in levels]\n"
        "            return [self.validation_trial(subject, {'n': n}, [cell]) for n, cell in enumerate(cells)]\n"
    )
    run("eval", "plugins=dim.py", "suite=[same,black,both]", checkpoint=trained_run, run_dir="scores")
    assert [one["metrics"]["top1"] > 20 for one in records("scores")] == [True, False, False, True]
    assert "a uint8 tensor" in mistake(
        "eval", "plugins=dim.py", "suite=floats", checkpoint=trained_run, run_dir="scores"
    )


def test_a_missing_plug_in_is_named():
    assert "absent.py is no Python file" in mistake("train", plugins="absent.py")
    assert "add plugins=<its file>" in mistake("train", attention="gated")
