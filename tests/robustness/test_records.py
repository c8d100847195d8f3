import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from robust_attention.data.images.splits import ImageData
from robust_attention.distributed.collectives import Ranks
from robust_attention.jobs.suites import build_suites
from robust_attention.models import ImageClassifier, Preprocessing
from robust_attention.models.cost import model_cost
from robust_attention.ops import rpc_attention
from robust_attention.robustness.evaluation import Evaluation
from robust_attention.robustness.evaluator import Evaluator
from robust_attention.robustness.loaded_checkpoint import LoadedCheckpoint
from robust_attention.robustness.subject import Subject
from robust_attention.robustness.trials import EvalContext
from robust_attention.runs.folder import RunFolder
from robust_attention.runs.records import ResultStore
from tests.commands import TINY, mistake, read, records, run, same_scores, suites
from tests.layouts import picture, split_folders
from tests.processes import Blow, launch, succeed


def test_no_score_replaces_another_and_results_show_the_latest(trained_run):
    shutil.copytree(trained_run, "run")
    run("eval", "suites.clean.samples=20", checkpoint="run")
    run("eval", checkpoint="run/checkpoints/best.ckpt")
    assert "the ema ones of run/checkpoints/last.ckpt" in run("eval", checkpoint="run", weights="ema")
    found = [
        (one["samples"], one["weights"]["kind"], one["weights"]["chosen_on_scored_split"]) for one in records("run")
    ]
    assert found == [(359, "raw", False), (20, "raw", False), (359, "raw", True), (359, "ema", False)]
    assert read(Path("run") / suites("run")["clean"]["record"]) == records("run")[-1]


def test_asking_again_keeps_where_and_when_a_score_was_made(trained_run):
    shutil.copytree(trained_run, "run")
    made = suites("run")["clean"]["environment"]
    run("eval", "data.val_split=val", checkpoint="run")
    assert [one["environment"] for one in records("run")] == [made]
    assert "Cells: 1 scored" in run("eval", "attention.backend=reference", checkpoint="run")
    assert "clean (train)" in run("eval", "data.val_split=train", "suites.clean.samples=5", checkpoint="run")


def test_a_sweep_takes_a_back_end_where_it_fits_and_names_a_shared_mistake_once():
    run("train", "-m", *TINY, "trainer.max_steps=1", "attention=rpc,symmetric")
    assert run("eval", "attention.backend=reference", checkpoint="runs").count("asked for") == 1
    assert "8/255" in mistake("eval", "suites.pgd.eps=8", suite="pgd", checkpoint="runs")


def test_a_limit_picks_the_same_images_for_every_model(trained_run):
    run("train", *TINY, "trainer.max_steps=1", "suites.clean.samples=20", seed=5, run_dir="a")
    run("eval", "suites.clean.samples=20", checkpoint=trained_run, run_dir="b")
    run("eval", "suites.clean.samples=20", seed=1, checkpoint=trained_run, run_dir="c")
    a, b, c = ((one["per_sample"]["clean"]["indices"], one["protocol"]) for (one,) in map(records, "abc"))
    assert a == b != c


def test_a_holdout_is_scored_unless_validation_is_asked_for():
    run("train", *TINY, "trainer.max_steps=1", "data.holdout=0.1", run_dir="run")
    for words in ([], ["data.holdout=0"]):
        run("eval", *words, checkpoint="run/checkpoints/best.ckpt")
    found = [(one["protocol"]["split"], one["weights"]["chosen_on_scored_split"]) for one in records("run")]
    assert found == [("holdout", False), ("holdout", True), ("validation", False)]


def test_a_holdout_is_not_scored_once_the_training_images_have_changed(tmp_path):
    split_folders(tmp_path / "data")
    words = "experiment=imagenet_mini", "batch_size=4", "trainer.max_steps=1", "data.root=data", "data.holdout=0.3"
    run("train", *TINY, *words, run_dir="run")
    Path("data/train/bee/0.JPEG").unlink()
    assert "training data has changed" in mistake("eval", checkpoint="run")


def test_a_cell_is_reused_only_for_the_same_weights_data_and_options(tmp_path):
    split_folders(tmp_path / "data")
    words = "experiment=imagenet_mini", "batch_size=4", "trainer.max_steps=2", "ema.enabled=true", "data.root=data"
    run("train", *TINY, *words, run_dir="run")

    def scored(*more):
        return int(run("eval", *more, checkpoint="run", suite="noise").split("Cells: ")[1].split()[0])

    assert [scored(), scored("batch_size=3"), scored("suites.noise.eps=1/255"), scored("seed=1")] == [1, 0, 1, 1]
    assert [scored("weights=ema"), scored("trainer.precision=bf16-mixed")] == [2, 2]
    before = len(records("run", "noise"))
    picture(99).save("data/val/bee/1.JPEG", "JPEG")
    assert scored() == 2
    assert len(records("run", "noise")) == before + 1


def test_one_models_scores_do_not_go_into_anothers_folder(trained_run):
    run("train", *TINY, "trainer.max_steps=1", run_dir="run")
    assert "holds another run" in mistake("eval", checkpoint=trained_run, run_dir="run")


def test_a_sweep_folder_or_a_glob_scores_each_finished_run_once(capsys):
    run("train", "-m", *TINY, "trainer.max_steps=1", "seed=0,1")
    run("train", *TINY, "trainer.max_time=00:00:00:00", run_dir="runs/stopped")
    assert run("eval", checkpoint="runs", suite="noise").count("Cells: 1 scored") == 2
    assert "runs/stopped is left out" in capsys.readouterr().err
    assert run("eval", checkpoint="runs/*/*/seed*", suite="noise").count("Cells: 0 scored") == 2


def test_logits_that_are_not_finite_count_as_wrong(trained_run):
    stored = torch.load(trained_run / "checkpoints/last.ckpt", weights_only=True)
    stored["state_dict"]["head.bias"][0] = torch.nan
    torch.save(stored, "nan.ckpt")
    assert "359 samples were not finite" in run("eval", checkpoint="nan.ckpt")
    assert suites("nan-scores")["clean"]["metrics"] == pytest.approx({"top1": 0, "top5": 0, "ece": 100})


def test_evaluations_at_the_same_time_lose_nothing(trained_run, tmp_path):
    names = ["clean", "noise", "fgsm", "patch_corruption"]
    jobs = []
    for suite in build_suites(names, "digits", {name: {"samples": 8} for name in names}):
        loaded = LoadedCheckpoint.load(str(trained_run))
        trials = suite.trials(Subject(loaded.model, ImageData(source="digits"))) * 5
        jobs.append(Evaluation(loaded, ResultStore(RunFolder(tmp_path)), trials))
    with ThreadPoolExecutor(len(jobs)) as pool:
        list(pool.map(lambda job: Evaluator(EvalContext(Ranks(torch.device("cpu")))).run(job), jobs))
    assert suites(tmp_path).keys() == {*names, "worst_case"}


@pytest.mark.slow
def test_a_killed_evaluation_goes_on_where_it_was(trained_run):
    words = "suite=corruptions", "suites.corruptions.corruptions=[contrast,gaussian_noise,shot_noise,pixelate]"
    words += "suites.corruptions.samples=20", "data.workers=0", f"checkpoint={trained_run}"
    assert launch("eval", *words, blow=Blow("cell", 3), run_dir="killed").codes == [-signal.SIGKILL]
    done = {file: file.stat().st_mtime_ns for file in Path("killed/cells").glob("*.json")}
    assert len(done) == 3
    assert f"Cells: {21 - len(done)} scored, {len(done)} already done" in run("eval", *words, run_dir="killed")
    assert done == {file: file.stat().st_mtime_ns for file in done}
    run("eval", *words, run_dir="unbroken")
    (resumed,), (unbroken,) = records("killed"), records("unbroken")
    assert all(resumed[key] == unbroken[key] for key in ("metrics", "cells", "per_sample", "protocol"))


@pytest.mark.slow
def test_three_ranks_score_each_image_once(trained_run):
    words = "suite=[clean,noise]", "suites.noise.samples=2", "trainer.accelerator=cpu", f"checkpoint={trained_run}"
    run("eval", *words, run_dir="one")
    succeed("eval", *words, "data.workers=0", ranks=3, batch_size=50, run_dir="three")
    for one, three in zip(records("one"), records("three"), strict=True):
        assert all(one[key] == three[key] for key in ("samples", "per_sample", "protocol"))
        assert three["metrics"] == same_scores(one["metrics"])


def test_macs_equal_a_count_by_hand(trained_run):
    tokens, width = 17, 32
    patches, head = 16 * 192 * width, width * 10
    block, attention = tokens * width * width * (2 + 1 + 2 * 2), 2 * tokens * tokens * width
    assert read(trained_run / "results.json")["cost"]["macs"] == patches + head + 2 * block + (4 + 1) * attention


def test_the_fused_operator_counts_as_its_reference_does(device):
    pytest.importorskip("triton")

    class Attention(torch.nn.Module):
        def forward(self, x):
            return rpc_attention(x, x, iterations=2, backend="triton")

    assert (
        model_cost(ImageClassifier(Attention(), [], Preprocessing(16)).to(device), device)["macs"] == 2 * 3 * 2 * 16**3
    )
