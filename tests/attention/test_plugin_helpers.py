import shutil
from pathlib import Path

import pytest

from robust_attention.launch.snapshot import take_snapshot
from tests.commands import TINY, mistake, read, records, run

PLUGIN = """
from robust_attention import register
from robust_attention.attention import Variant
from tools.mixing import mix

@register("helped")
class Helped(Variant):
    def forward(self, q, k, v, context):
        return mix(v)
"""
HELPED = *TINY, "trainer.max_steps=2", "plugins=idea/helped.py", "attention=helped"


@pytest.fixture(autouse=True)
def _files(_in_own_folder):
    Path("idea/tools").mkdir(parents=True)
    Path("idea/helped.py").write_text(PLUGIN)
    Path("idea/tools/mixing.py").write_text("from .sizes import SCALE\n\ndef mix(v):\n    return SCALE * v\n")
    Path("idea/tools/sizes.py").write_text("SCALE = 1\n")


@pytest.mark.parametrize("on_path", [False, True])
def test_an_edited_helper_refuses_a_resume_and_its_scores_stand_apart(forget_plugins, monkeypatch, capsys, on_path):
    library = Path("library" if on_path else "idea").absolute()
    if on_path:
        shutil.move("idea/tools", library / "tools")
        monkeypatch.syspath_prepend(library)
    run("train", *HELPED)
    (folder,) = Path("runs").glob("*/*/seed0")
    assert set(read(folder / "results.json")["plugin_helpers"]) == {"tools.mixing", "tools.sizes"}

    (library / "tools/sizes.py").write_text((library / "tools/sizes.py").read_text() + "# a comment\n")
    forget_plugins()
    assert "helper tools.sizes has changed" in mistake("train", *HELPED)
    (library / "tools/sizes.py").write_text("SCALE = 9\n")
    forget_plugins()
    assert "computes something else" in mistake("train", *HELPED)
    assert "1 scored" in run("eval", "plugins=idea/helped.py", checkpoint=folder)
    assert "has changed since" in capsys.readouterr().err
    assert ["edited_variant" in record["protocol"] for record in records(folder)] == [False, True]

    run("train", *HELPED, seed=1)
    assert len(list(Path("runs").glob("*/*"))) == 1
    assert "2 seeds" not in run("report", "runs")


def test_a_snapshot_holds_the_helpers():
    snapshot = take_snapshot(Path("code"), [Path("idea/helped.py").absolute()])
    assert [file.read_text() for file in snapshot.glob("plugins/**/*sizes.py")] == ["SCALE = 1\n"]


def test_two_helpers_of_one_name_are_refused():
    shutil.copytree("idea", "other")
    Path("other/helped.py").write_text(PLUGIN.replace('"helped"', '"other"'))
    Path("other/tools/sizes.py").write_text("SCALE = 2\n")
    assert "under the same name" in mistake("train", *HELPED, "plugins=[idea/helped.py,other/helped.py]")
