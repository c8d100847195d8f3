"""The other tasks and variants, at their real widths and batch sizes. Two layers compile sooner, and show as much."""

import math
from pathlib import Path

import pytest

from robust_attention.attention import variant_names
from tests.commands import REHEARSAL, run, suites
from tests.gpu.jobs import on_the_kernel, photographs, sized, training_loss
from tests.layouts import scene_folders

pytestmark = pytest.mark.gpu

SHORT = "model.depth=2", "trainer.max_steps=3"


def test_the_language_model_trains_with_the_whole_vocabulary(tmp_path):
    words = [f"w{index}" for index in range(60 if REHEARSAL else 267_733)]
    # As in real text, most tokens are frequent words. Logits for so many rare ones would not fit a small GPU.
    train = [token for word in words for token in (word, *words[:9])]
    for split, kept in (("train", train), ("valid", words[:600]), ("test", words[-600:])):
        (tmp_path / f"{split}.txt").write_text(" ".join(kept))
    size = sized(["data.workers=2"], ["model.context=8", "model.cutoffs=[10,20]"])
    printed = run("train", "task=wikitext103", f"data.root={tmp_path}", *SHORT, *size, *on_the_kernel(), run_dir="run")
    assert "RPC backend: triton" in printed
    assert "bf16-mixed" in printed
    assert training_loss("run") > math.log(9)  # Three steps do not get beyond the frequent words.
    assert 10 < suites("run")["clean"]["metrics"]["perplexity"] < 1e10


def test_segmenter_trains_and_is_attacked():
    pytest.importorskip("mmseg")
    data = f"data.root={scene_folders(Path('ade'), (32, 2))}"
    size = sized(["data.workers=2"], ["model.image_size=32", "attention.backend=reference"])
    printed = run("train", "task=ade20k", data, *SHORT, *size, "suite=fgsm", run_dir="run")
    assert ("RPC backend: triton" in printed) != REHEARSAL
    assert training_loss("run") == pytest.approx(math.log(150), rel=0.3)
    assert suites("run").keys() == {"clean", "fgsm"}


@pytest.mark.parametrize("variant", sorted(set(variant_names()) - {"rpc"}))
def test_a_variant_trains_to_its_float32_loss(variant):
    compiling = "auto" if variant == "fourier" else "false"  # It alone has operators of our own.
    size = sized(["batch_size=32", "data.workers=2"], ["model.image_size=32"])
    overrides = "task=imagenet", f"attention={variant}", photographs(128), *SHORT, *size
    run("train", *overrides, compile=compiling, run_dir="default")
    run("train", *overrides, "trainer.precision=32-true", compile="false", run_dir="float32")
    assert training_loss("default") == pytest.approx(training_loss("float32"), rel=0.03)
