"""A stored cell is reused for its own data alone, and finding it takes no look at every file."""

import os
import shutil
from pathlib import Path

import pytest
import torch

from tests.commands import TINY, records, run
from tests.layouts import class_folders, picture, settled, split_folders

CLASSES = "n01440764", "n01443537", "n01484850"


@pytest.fixture(scope="module")
def _trained(tmp_path_factory):
    top = tmp_path_factory.mktemp("trained")
    words = *TINY, "task=imagenet", "model=vit_digits", "batch_size=6", "trainer.max_steps=1"
    run("train", *words, f"data.root={split_folders(top / 'data', CLASSES)}", run_dir=top / "run")
    return top / "run"


@pytest.fixture(autouse=True)
def _run(_trained, _in_own_folder):
    shutil.copytree(_trained, "run")


def scored(root):
    return int(run("eval", f"data.root={root}", checkpoint="run").split("Cells: ")[1].split()[0])


def bitmaps(root, changed=None):
    """Files of one size and one time."""
    for name in CLASSES:
        (root / name).mkdir(parents=True)
        for index in range(20):
            picture([index, (name, index) == changed]).save(root / name / f"{index:02}.bmp")
    return settled(root)


def test_folders_that_agree_in_names_sizes_and_times_get_their_own_scores():
    one, other = bitmaps(Path("one")), bitmaps(Path("other"), changed=(CLASSES[0], 1))
    assert [scored(one), scored(other), scored(one)] == [1, 1, 0]
    assert len({record["protocol"]["data"] for record in records("run")}) == 3


def test_a_replaced_file_is_noticed_though_its_time_is_restored():
    root = bitmaps(Path("val"))
    assert scored(root) == 1
    picture(99).save("new.bmp")
    Path("new.bmp").replace(root / CLASSES[0] / "01.bmp")
    assert scored(settled(root)) == 1


def test_system_calls_grow_with_the_folders_and_not_with_the_files(monkeypatch):
    def count(images):
        root, calls, stat = Path(f"c{images}").absolute(), [], os.stat
        for level in "12":
            class_folders(root / "fog" / level, CLASSES, images, size=(32, 32))
        words = f"suites.imagenet_c.root={settled(root)}", "suites.imagenet_c.samples=2"
        with monkeypatch.context() as patch:
            patch.setattr(os, "stat", lambda path, **options: calls.append(str(path)) or stat(path, **options))
            for _ in range(2):
                run("eval", *words, checkpoint="run", suite="imagenet_c")
        return sum(path.startswith(str(root)) for path in calls)

    assert 0 < count(10) == count(100)


def test_report_finds_superseded_weights_without_loading_them(monkeypatch):
    shutil.copytree("run", "other")
    run("train", *TINY, "trainer.max_steps=1", run_dir="digits")
    shutil.copy("digits/checkpoints/last.ckpt", "other/checkpoints/last.ckpt")
    monkeypatch.setattr(torch, "load", None)
    assert "other: scores of superseded weights" in run("report", "run", "other")
