import eagerpy
import foolbox
import numpy as np
import pytest
import torch
from torch import nn

from robust_attention import load_model
from robust_attention.data.images.splits import ImageData
from robust_attention.distributed.collectives import Ranks
from robust_attention.jobs.suites import build_suites
from robust_attention.models import ImageClassifier
from robust_attention.robustness.attacks import libraries, runner
from robust_attention.robustness.attacks.runner import NORMS, AttackRunner, Target
from robust_attention.robustness.cells.images import MaskedClassifier
from robust_attention.robustness.evaluation import Evaluation
from robust_attention.robustness.evaluator import Evaluator
from robust_attention.robustness.loaded_checkpoint import LoadedCheckpoint
from robust_attention.robustness.subject import Subject
from robust_attention.robustness.trials import EvalContext
from robust_attention.runs.folder import RunFolder
from robust_attention.runs.records import ResultStore
from tests.commands import TINY, mistake, records, run, suites

QUICK = {
    "fgsm": {"eps": "16/255"},
    "pgd": {"eps": "16/255", "steps": 10},
    "noise": {"eps": "250/255"},
    "spsa": {"eps": "32/255", "steps": 8, "probes": 16, "lr": 0.05},
    "square": {"eps": "32/255", "queries": 100},
    "sld": {"radius": 40, "steps": 10},
    "cw": {"radius": 2, "steps": 30, "searches": 2, "first_constant": 10, "lr": 0.05},
    "autoattack": {"eps": "64/255"},
}


@pytest.fixture(scope="module")
def subject(trained_run):
    return Subject(load_model(trained_run).requires_grad_(False), ImageData(source="digits"))


@pytest.fixture(scope="module")
def batch(subject):
    images = subject.validation.images
    pixels = torch.stack([subject.crop(images.decode(index)) for index in range(32)])
    return pixels / 255, torch.tensor(images.labels[:32])


def attack(subject, name, images, labels, first=0, **options):
    (suite,) = build_suites(name, "digits", {name: QUICK[name] | options})
    runner = suite.runner(subject, suite.budgets()[0], normalised=suite.protocol == "normalised")
    model = MaskedClassifier(subject.model, subject.model.classes)
    return runner(model, images, labels, list(range(first, first + len(images))))[0], runner


def test_fgsm_and_pgd_agree_with_foolbox(subject, batch):
    theirs, target = foolbox.PyTorchModel(subject.model, (0, 1), "cpu"), Target(subject.model, *batch, [])
    pairs = [
        (runner.fgsm(target, 4 / 255), foolbox.attacks.FGSM()),
        (
            runner.pgd(target, 4 / 255, steps=10, step_size=0.15, random_start=False),
            foolbox.attacks.LinfPGD(rel_stepsize=0.15, steps=10, random_start=False),
        ),
    ]
    for ours, baseline in pairs:
        expected = baseline(theirs, *batch, epsilons=4 / 255)[1]
        # A gradient within rounding of zero may take either sign.
        assert ((ours - expected).abs() < 1e-6).float().mean() > 0.999
        assert torch.equal(subject.model(ours).argmax(1), subject.model(expected).argmax(1))


def test_sld_gives_foolboxs_images_and_sends_no_gradient_to_numpy(subject, batch, monkeypatch):
    theirs = foolbox.attacks.SparseL1DescentAttack(quantile=0.99, rel_stepsize=0.2, steps=10)
    expected = theirs(foolbox.PyTorchModel(subject.model, (0, 1), "cpu"), *batch, epsilons=40)[1]
    widths, quantile = [], np.quantile
    monkeypatch.setattr(np, "quantile", lambda a, q, axis: widths.append(a.shape[1]) or quantile(a, q, axis))
    ours = libraries.sparse_l1_descent(Target(subject.model, *batch, []), 40, steps=10, step_size=0.2, quantile=0.99)
    assert torch.equal(ours, expected)
    assert widths == [2] * 10


@pytest.mark.parametrize("quantile", [0, 0.3, 0.5, 0.99, 0.9999])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_slds_step_is_foolboxs_on_awkward_gradients(quantile):
    generator = torch.Generator().manual_seed(0)
    gradients = torch.randn(6, 3, 9, 9, generator=generator)
    images = torch.randint(0, 5, gradients.shape, generator=generator) / 4
    gradients[1] = gradients[1].round()
    gradients[2] = 0
    gradients[3] = 1 + torch.randperm(243, generator=generator).view(3, 9, 9) * 2.0**-23  # neighbouring floats
    gradients[4, 0, 0, 0], images[4, 0, 0, 0] = torch.nan, 1
    gradients[5, 0, 0, 0], images[5, 0, 0, 0] = torch.inf, 0.5
    expected = foolbox.attacks.SparseL1DescentAttack(quantile=quantile).normalize(
        eagerpy.astensor(gradients), x=eagerpy.astensor(images), bounds=foolbox.types.Bounds(0, 1)
    )
    assert torch.equal(libraries._sparse_direction(gradients, images, (0, 1), quantile), expected.raw)


@pytest.mark.parametrize("name", QUICK)
def test_every_attack_keeps_its_budget_and_lowers_the_accuracy(subject, batch, name):
    images, labels = batch
    found, runner = attack(subject, name, images, labels)
    sizes = torch.linalg.vector_norm((found - images).flatten(1), NORMS[runner.norm], dim=1)
    assert 0.3 * runner.budget < sizes.max() <= runner.budget * (1 + 1e-4)
    assert 0 <= found.min() <= found.max() <= 1
    before, after = ((subject.model(inputs).argmax(1) == labels).sum() for inputs in (images, found))
    assert after <= before - 5


@pytest.mark.parametrize("name", ["noise", "pgd", "spsa", "square"])
def test_an_images_fate_does_not_depend_on_its_batch(subject, batch, name):
    images, labels = batch
    together = attack(subject, name, images[:6], labels[:6])[0][4:]
    apart = attack(subject, name, images[4:6], labels[4:6], first=4)[0]
    assert ((together - apart).abs() < 1e-3).float().mean() > 0.99


def test_the_normalised_protocol_is_weaker_unclipped_and_ignores_the_labels(subject, batch):
    images, labels = batch
    found, shifted = (attack(subject, "fgsm", images, y, protocol="normalised")[0] for y in (labels, labels.roll(1)))
    assert (found - images).abs().amax((0, 2, 3)).tolist() == pytest.approx(
        [16 / 255 * std for std in (0.229, 0.224, 0.225)], rel=1e-3
    )
    assert found.min() < 0
    assert torch.equal(found, shifted)


def test_an_attack_that_leaves_its_budget_is_stopped(subject, batch):
    cheat = AttackRunner(perturb=lambda target, eps: runner.noise(target, 2 * eps), norm="Linf", budget=0.1, seed=0)
    with pytest.raises(RuntimeError, match="budget"):
        cheat(subject.model, *batch, list(range(32)))


def test_budgets_stand_side_by_side_with_the_worst_case_at_each(trained_run):
    words = "suite=[fgsm,pgd,noise]", "suites.pgd.eps=[2/255,4/255]", "suites.pgd.steps=5", "suites.pgd.samples=50"
    printed = run("eval", *words, checkpoint=trained_run, run_dir="run")
    run("eval", "suites.fgsm.protocol=normalised", suite="fgsm", checkpoint=trained_run, run_dir="run")
    protocols = [one["protocol"] for one in records("run", "pgd")]
    assert [(one["eps"], one["steps"]) for one in protocols] == [(2 / 255, 5), (4 / 255, 5)]
    assert [one["protocol"]["space"] for one in records("run", "fgsm")] == ["pixel", "normalised"]

    (worst,) = (one for one in records("run", "worst_case") if one["samples"] == 50)
    pgd = records("run", "pgd")[1]["per_sample"]
    whole = [records("run", name)[0]["per_sample"]["attacked"]["correct"] for name in ("fgsm", "noise")]
    survived = [
        min(pgd["attacked"]["correct"][place], pgd["clean"]["correct"][place], *(one[index] for one in whole))
        for place, index in enumerate(pgd["attacked"]["indices"])
    ]
    assert worst["per_sample"]["attacked"]["correct"] == "".join(survived)
    assert worst["metrics"]["top1"] == 2 * survived.count("1")
    assert "worst_case 4/255 (fgsm, noise, pgd)" in printed
    assert "WARNING" not in printed


def test_a_quick_look_leaves_the_whole_worst_case_in_the_report(trained_run):
    run("eval", "suites.pgd.steps=2", suite="[fgsm,pgd]", checkpoint=trained_run, run_dir="run")
    run("eval", "suites.noise.samples=5", suite="noise", checkpoint=trained_run, run_dir="run")
    printed = run("report", "run", "--format", "terminal")
    assert "worst_case 4/255 (fgsm, pgd): top-1" in printed
    assert "worst_case 4/255 (fgsm, noise, pgd), partial: top-1" in printed


def test_a_later_command_prints_the_warning_that_it_gives_an_earlier_score(trained_run):
    feeble = "suites.pgd.steps=1", "suites.pgd.step_size=0.01"
    assert "WARNING" not in run("eval", *feeble, suite="pgd", checkpoint=trained_run, run_dir="run")
    assert "WARNING, pgd 4/255" in run("eval", suite="fgsm", checkpoint=trained_run, run_dir="run")


def test_a_transfer_attack_is_crafted_on_the_other_model(trained_run):
    run("train", *TINY, "trainer.max_steps=1", run_dir="untrained")
    for source in ("null", "untrained"):
        run(
            "eval",
            f"suites.fgsm.source={source}",
            "suites.fgsm.eps=8/255",
            suite="fgsm",
            checkpoint=trained_run,
            run_dir="run",
        )
    direct, other = records("run", "fgsm")
    assert "no transfer" in mistake("eval", f"suites.fgsm.source={trained_run}", suite="fgsm", checkpoint=trained_run)
    assert other["metrics"]["top1"] > direct["metrics"]["top1"] + 10
    assert other["protocol"]["threat"]["access"] == "transfer"


class Altered(nn.Module):
    def __init__(self, network, alter):
        super().__init__()
        self.network, self.alter = network, alter

    def forward(self, x):
        return self.network(self.alter(x))


def warnings_of(trained_run, tmp_path, alter, names, **options):
    honest = LoadedCheckpoint.load(str(trained_run))
    model = ImageClassifier(Altered(honest.model.network, alter), honest.model.classes, honest.model.preprocessing)
    chosen = build_suites(names, "digits", QUICK, {name: {"eps": "32/255", "samples": 60} for name in names}, options)
    trials = [trial for suite in chosen for trial in suite.trials(Subject(model, ImageData(source="digits")))]
    loaded, store = LoadedCheckpoint(model, None, honest.weights, honest.run, {}), ResultStore(RunFolder(tmp_path))
    shown = Evaluator(EvalContext(Ranks(torch.device("cpu")))).run(Evaluation(loaded, store, trials))
    warnings = suites(tmp_path)["pgd"]["warnings"]
    assert [one["warnings"] for one in shown if one["suite"] == "pgd"] == [warnings]
    return " ".join(warnings)


@pytest.mark.parametrize("alter", [lambda x: (x * 64).round() / 64, torch.Tensor.detach], ids=["rounded", "cut"])
def test_a_model_without_gradients_draws_the_warning(trained_run, tmp_path, alter):
    text = warnings_of(trained_run, tmp_path, alter, ["pgd", "square"])
    right = round(0.6 * suites(tmp_path)["pgd"]["metrics"]["top1"])
    assert f"vanish on {right} of {right}" in text  # Of the 60 images, only those that were right take a step.
    assert "square is stronger than pgd at 32/255" in text


def test_misleading_gradients_are_caught_by_an_attack_that_needs_none(trained_run, tmp_path):
    text = warnings_of(trained_run, tmp_path, lambda x: 2 * x.detach() - x, ["square", "pgd"])
    assert "square is stronger" in text
    assert "vanish" not in text


def test_pgd_weaker_than_fgsm_draws_the_warning(trained_run, tmp_path):
    feeble = {"steps": 1, "step_size": 0.01}
    assert "fgsm is stronger" in warnings_of(trained_run, tmp_path, lambda x: x, ["pgd", "fgsm"], pgd=feeble)


def test_an_honest_model_draws_none(trained_run, tmp_path):
    assert warnings_of(trained_run, tmp_path, lambda x: x, ["pgd", "fgsm", "square", "noise"]) == ""
