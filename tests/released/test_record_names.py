"""A score keeps its record's name from release to release, so that a new one replaces or joins the right ones."""

from pathlib import Path

from tests.commands import CHECKOUT, run
from tests.layouts import corpus

FORMATS = CHECKOUT / "tests/formats"
NAMES = Path(__file__).with_name("record_names.txt")


def record_names():
    suites = "pgd", "fgsm", "noise", "patch_corruption"
    limits = (f"suites.{name}.samples=4" for name in suites)
    run(
        "eval",
        f"suite=[{','.join(suites)}]",
        *limits,
        "suites.pgd.early_stop=false",
        checkpoint=FORMATS / "1",
        run_dir="digits",
    )
    text = f"data.root={corpus(Path('text'))}"
    run("eval", text, "suite=[clean,word_swap]", checkpoint=FORMATS / "1-text", run_dir="language")
    scenes = f"data.root={FORMATS / '1-segmentation/data'}"
    run("eval", scenes, "suite=[clean,fgsm]", checkpoint=FORMATS / "1-segmentation/run", run_dir="scenes")
    return sorted(map(str, Path().glob("*/records/*.json")))


def test_records_keep_their_names():
    assert record_names() == NAMES.read_text().split()
