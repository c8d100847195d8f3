"""A sweep is scored in one pass, with the scores that each run gets alone."""

import shutil
from pathlib import Path

import pytest

from robust_attention.jobs import evaluate
from robust_attention.models import VisionTransformer
from robust_attention.robustness import evaluator
from robust_attention.robustness.cells import images as image_cells
from robust_attention.robustness.corruptions.generators import Corrupt
from tests.commands import TINY, TINY_SEGMENTER, first_in_ci, records, run
from tests.layouts import scene_folders
from tests.processes import succeed

SUITE = "suite=corruptions", "suites.corruptions.corruptions=[shot_noise,fog]", "suites.corruptions.severities=[1,5]"
DIGITS = *SUITE, "suites.corruptions.samples=30", "data.workers=0"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Two runs at 32 px, and one that crops otherwise."""
    root = tmp_path_factory.mktemp("sweep")
    for name, own in {"a": "attention=rpc", "b": "attention=softmax", "c": "model.image_size=40"}.items():
        run("train", *TINY, "trainer.max_epochs=1", "suites.clean.samples=2", own, run_dir=root / name)
    return root


@pytest.fixture
def sweep(trained):
    return shutil.copytree(trained, "sweep")


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or original(*given))
    return calls


def scores(folder):
    (record,) = records(folder, "corruptions")
    return [record[key] for key in ("metrics", "per_sample", "protocol", "samples")]


def assert_scored_as_alone(names, *words):
    for name in names:
        run("eval", *words, checkpoint=f"sweep/{name}", run_dir=f"alone/{name}")
        assert scores(f"sweep/{name}") == scores(f"alone/{name}")


def test_each_image_is_decoded_and_corrupted_once_for_each_preprocessing(sweep, monkeypatch):
    decoded = count_calls(monkeypatch, image_cells._ImageSamples, "__getitem__")
    corrupted = count_calls(monkeypatch, Corrupt, "__call__")
    assert "for 2 models" in run("eval", *DIGITS, checkpoint=sweep)
    assert (len(decoded), len(corrupted)) == (2 * 30, 2 * 30 * 4)
    assert_scored_as_alone("abc", *DIGITS)
    assert run("eval", *DIGITS, checkpoint=sweep).count("0 scored, 5 already done") == 3


def test_models_that_do_not_fit_together_take_turns(sweep, monkeypatch):
    monkeypatch.setattr(evaluate, "_ROOM_ON_A_CPU", 1)
    assert "models" not in run("eval", *DIGITS, checkpoint=sweep)
    assert_scored_as_alone("ab", *DIGITS)


def test_a_model_that_fails_does_not_take_the_others_with_it(sweep, monkeypatch, capsys):
    forward = VisionTransformer.forward

    def fail_on_batches(network, images):
        if network.plan.name == "rpc" and images.shape[-1] == 32 and len(images) > 2:
            raise RuntimeError("planted")
        return forward(network, images)

    monkeypatch.setattr(VisionTransformer, "forward", fail_on_batches)
    with pytest.raises(SystemExit):
        run("eval", *DIGITS, checkpoint=sweep)
    assert "1 of 3 jobs failed" in capsys.readouterr().err
    assert_scored_as_alone("bc", *DIGITS)


def test_a_long_evaluation_says_once_how_long_it_will_take(sweep, monkeypatch):
    assert "Expected time" not in run("eval", *DIGITS, checkpoint="sweep/a")
    monkeypatch.setattr(evaluator, "_SECONDS_BEFORE_ESTIMATE", 0)
    monkeypatch.setattr(evaluator, "_SECONDS_WORTH_AN_ESTIMATE", 0)
    assert run("eval", *DIGITS, checkpoint="sweep/b").count("Expected time: corruptions needs about") == 1


@pytest.mark.slow
@pytest.mark.parametrize("workers", first_in_ci([0, 1]))
def test_a_sweep_shares_its_pass_on_two_ranks(sweep, workers):
    succeed("eval", *DIGITS, f"data.workers={workers}", "batch_size=4", checkpoint=Path(sweep).absolute(), ranks=2)
    assert_scored_as_alone("ab", *DIGITS)


@pytest.mark.parametrize("generator", ["library", "torch"])
def test_segmenters_share_a_pass(generator):
    pytest.importorskip("mmseg")
    data = f"data.root={scene_folders(Path('data'), (6, 2))}"
    for seed, name in enumerate("ab"):
        run("train", *TINY_SEGMENTER, data, "trainer.max_steps=1", seed=seed, run_dir=f"sweep/{name}")
    words = *SUITE, f"suites.corruptions.generator={generator}", "data.workers=0"
    assert "for 2 models" in run("eval", *words, checkpoint="sweep")
    assert_scored_as_alone("ab", *words)
