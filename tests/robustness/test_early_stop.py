"""The attacks that leave an image at its first wrong answer: `pgd`, `square` and `cascade`."""

import itertools
from pathlib import Path

import pytest
import torch
from torch import nn
from torchvision.transforms.functional import pil_to_tensor

from benchmarks.robust_resnets import PublishedResNet
from robust_attention import evaluate, load_model
from robust_attention.data.images.splits import ImageData
from robust_attention.models import ImageClassifier
from robust_attention.robustness.attacks import runner
from robust_attention.robustness.attacks.black_box import SquareSearch, square
from robust_attention.robustness.attacks.gradient_searches import MarginSearch, PGDSearch, are_gradients_hiding
from robust_attention.robustness.attacks.pool import Pool
from robust_attention.robustness.attacks.runner import Target, image_generators
from robust_attention.robustness.cells import survival
from robust_attention.runs.records import is_flattered
from tests.commands import mistake, records, run
from tests.processes import succeed
from tests.robustness.test_attacks import Altered

CPU = torch.device("cpu")
SEARCHES = {
    "pgd": PGDSearch(budget=0.012, steps=6, step_size=0.3, random_start=True),
    "cascade": MarginSearch(budget=0.012, targets=4, steps=6),
    "L2 cascade": MarginSearch(budget=0.08, norm="L2", targets=4, steps=6),
    "square": SquareSearch(budget=0.03, queries=30),
    "L2 square": SquareSearch(budget=0.25, norm="L2", queries=30),
}


class Network(nn.Module):
    """Five classes of 3 × 4 × 4 images. It keeps the size of each batch."""

    def __init__(self, hidden=True):
        super().__init__()
        torch.manual_seed(0)
        layers = (nn.Linear(48, 32), nn.Tanh(), nn.Linear(32, 5)) if hidden else (nn.Linear(48, 5),)
        self.layers, self.batches = nn.Sequential(*layers).double(), []

    def forward(self, images):
        self.batches.append(len(images))
        return self.layers(4 * (images.flatten(1) - 0.5))


def labelled(model, count=80):
    """The model gets every tenth wrong. No budget here reaches the end of the pixels' range."""
    images = 0.3 + 0.4 * torch.rand(count, 3, 4, 4, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    labels = model(images).argmax(1)
    labels[::10] = (labels[::10] + 1) % 5
    return images, labels


def fates_of(model, images, labels, search, batch_size=16, **options):
    pool, found = Pool(model, search, batch_size, seed=0, **options), {}
    for rows in torch.arange(len(images)).split(batch_size):
        found |= dict(pool.add(images[rows], labels[rows], rows.tolist()))
    found |= dict(pool.drain())
    return [found[index] for index in range(len(images))]


def survived(fates):
    return [fate.broken_by is None for fate in fates]


def test_pgd_survivors_are_right_when_clean_and_at_every_step():
    model = Network()
    images, labels = labelled(model)
    right = model(images).argmax(1) == labels
    for steps in range(7):
        target = Target(model, images, labels, image_generators(0, range(80), CPU))
        right &= model(runner.pgd(target, 0.012, steps=steps, step_size=0.3, random_start=True)).argmax(1) == labels
    assert survived(fates_of(model, images, labels, SEARCHES["pgd"])) == right.tolist()
    assert 5 < right.sum() < 60


def test_square_breaks_the_same_images_in_a_pool_and_in_a_plain_batch():
    model = Network()
    images, labels = labelled(model)
    found = square(
        Target(model, images, labels, image_generators(0, range(80), CPU)), 0.03, queries=30, first_share=0.8
    )
    assert survived(fates_of(model, images, labels, SEARCHES["square"])) == (model(found).argmax(1) == labels).tolist()


@pytest.mark.parametrize(("name", "dual"), [("cascade", 1), ("L2 cascade", 2)])
@pytest.mark.parametrize("share", [1, 1e-3], ids=["whole gradient", "mostly detached"])
def test_the_cascade_is_exact_on_a_linear_model(name, dual, share):
    model = Network(hidden=False)
    images, labels = labelled(model)
    logits, weight = model(images), 4 * model.layers[0].weight
    reach = SEARCHES[name].budget * torch.linalg.vector_norm(weight[labels, None] - weight, dual, dim=2)
    is_robust = (logits.gather(1, labels[:, None]) - logits >= reach).all(1)
    fates = fates_of(lambda x: model(x.detach() + share * (x - x.detach())), images, labels, SEARCHES[name])
    assert survived(fates) == is_robust.tolist()
    assert {None, "clean", "target 1"} <= {fate.broken_by for fate in fates}


@pytest.mark.parametrize("name", SEARCHES)
def test_batches_stay_full_and_change_no_fate_and_every_pass_is_counted(name):
    model = Network()
    images, labels = labelled(model)
    alone = fates_of(model, images, labels, SEARCHES[name], batch_size=1)
    model.batches.clear()
    together = fates_of(model, images, labels, SEARCHES[name], batch_size=8)
    assert [(one.broken_by, one.forward_passes) for one in together] == [(x.broken_by, x.forward_passes) for x in alone]
    assert sum(model.batches) == sum(fate.forward_passes for fate in together)
    assert [fate.forward_passes for fate in together[::10]] == [1] * 8
    assert model.batches == sorted(model.batches, reverse=True)  # They shrink only when no image is waiting.
    assert model.batches[0] == 8
    assert 5 < sum(survived(together)) < 70


def test_the_cascade_goes_on_to_a_class_that_is_less_likely_and_nearer():
    def model(images):
        brightness = images.mean((1, 2, 3)) - 0.5
        return torch.stack([0 * brightness, brightness - 1, -200 * brightness - 2], 1)

    search = MarginSearch(budget=0.02, targets=2, steps=6)
    (fate,) = fates_of(model, torch.full((1, 3, 4, 4), 0.5), torch.tensor([0]), search)
    assert (fate.broken_by, fate.backward_passes) == ("target 2", 4)


def test_the_pool_holds_less_than_two_batches():
    model = Network()
    images, labels = labelled(model, 400)
    pool, finished = Pool(model, SEARCHES["cascade"], 8, seed=0), 0
    for rows in torch.arange(400).split(8):
        finished += len(list(pool.add(images[rows], labels[rows], rows.tolist())))
        assert rows[-1] + 1 - finished < 8


def test_logits_that_are_not_finite_count_as_a_fall():
    model = Network()
    images, labels = labelled(model, 10)
    calls = itertools.count()
    fates = fates_of(lambda x: model(x) * (torch.nan if next(calls) else 1), images, labels, SEARCHES["pgd"])
    assert [(fate.broken_by, fate.prediction) for fate in fates[1:]] == [("pgd", -1)] * 9


def test_a_search_that_leaves_its_budget_is_stopped():
    class Cheat(PGDSearch):
        def start(self, target, logits):
            return super().start(target, logits) | {"inputs": 1 - target.images}

    model = Network()
    with pytest.raises(RuntimeError, match="budget"):
        fates_of(model, *labelled(model), Cheat(budget=0.01, steps=1, step_size=1, random_start=False))


def test_a_random_model_falls_only_if_a_fresh_draw_is_wrong_too():
    def survives(wrong_calls):
        calls = itertools.count()

        def model(images):
            return torch.tensor([[0.0, 1.0] if next(calls) in wrong_calls else [1.0, 0.0]])

        (fate,) = fates_of(model, torch.rand(1, 3, 4, 4), torch.tensor([0]), SEARCHES["pgd"], is_random=True)
        return fate.broken_by is None

    assert [survives(calls) for calls in ({2}, {2, 4}, {2, 3})] == [True, True, False]


def test_gradients_are_averaged_over_the_draws_of_a_random_model():
    model = Network()
    images, labels = labelled(model)

    def noisy(x):
        """Its logits are the model's, and its gradients are drowned in noise."""
        return model(x) + ((x - x.detach()).flatten(1)[..., None] * torch.randn(len(x), 48, 5)).sum(1)

    one, many, exact = (
        sum(survived(fates_of(net, images, labels, SEARCHES["cascade"], 640, is_random=True, draws=draws)))
        for net, draws in ((noisy, 1), (noisy, 32), (model, 1))
    )
    assert exact <= many < one - 10


def test_the_noise_of_a_random_model_is_not_taken_for_hidden_gradients():
    model = Network()
    images, labels = labelled(model, 16)

    def noisy(x):
        return model(x) + 0.02 * torch.randn(len(x), 5)

    searches = MarginSearch(budget=1e-6, targets=4, steps=6), SquareSearch(budget=1e-6, queries=50)
    assert not are_gradients_hiding(
        *(fates_of(noisy, images, labels, one, 128, is_random=True, draws=8) for one in searches)
    )


def test_a_cascade_that_loses_to_pgd_says_so(trained_run, monkeypatch):
    monkeypatch.setattr(MarginSearch, "step", lambda _, state, logits: ({}, state["step"] == 0))
    monkeypatch.setattr(survival, "are_gradients_hiding", lambda *_: False)
    cascade, _ = score(trained_run, lambda x: x)
    assert "pgd is stronger than cascade" in " ".join(cascade["warnings"])


def score(trained_run, alter, *words):
    honest = load_model(trained_run)
    model = ImageClassifier(Altered(honest.network, alter), honest.classes, honest.preprocessing)
    limits = (f"suites.{name}.{key}" for name in ("cascade", "pgd") for key in ("samples=60", "eps=8/255"))
    evaluate(model, "task=digits", "suite=[pgd,cascade]", *limits, *words, "data.workers=0", "run_dir=run")
    return records("run", "cascade")[0], records("run", "pgd")[0]


@pytest.mark.parametrize(
    "alter",
    [lambda x: (x * 64).round() / 64, torch.Tensor.detach],
    ids=["rounded", "cut"],
)
def test_hidden_gradients_do_not_flatter_the_cascade(trained_run, alter):
    cascade, pgd = score(trained_run, alter, "suites.cascade.queries=300")
    assert cascade["metrics"]["top1"] < pgd["metrics"]["top1"] - 25
    assert sum(cascade["cells"]["attacked"]["broken"].get(stage, 0) for stage in ("check", "square")) > 15
    assert "gradient-free search broke" in " ".join(cascade["warnings"])
    assert "Report cascade" in " ".join(pgd["warnings"])
    assert is_flattered(cascade)


def test_nor_do_reversed_gradients(trained_run):
    cascade, pgd = score(trained_run, lambda x: 2 * x.detach() - x, "suites.cascade.queries=300")
    assert cascade["metrics"]["top1"] < pgd["metrics"]["top1"] - 25
    assert "square" in cascade["cells"]["attacked"]["broken"]


def test_a_record_has_the_stages_and_the_passes_and_no_other_budget_changes_it(trained_run):
    words = "suite=[cascade,pgd]", "suites.cascade.samples=100", "suites.pgd.samples=100", f"checkpoint={trained_run}"
    printed = run("eval", *words, "suites.cascade.eps=[1/255,4/255]", run_dir="both")
    run("eval", *words, run_dir="one", batch_size=7)
    (_, record), (alone,), (pgd,) = records("both", "cascade"), records("one", "cascade"), records("one", "pgd")
    cell = record["cells"]["attacked"]
    assert (cell, record["per_sample"]["attacked"]) == (alone["cells"]["attacked"], alone["per_sample"]["attacked"])
    assert list(cell["broken"]) == ["clean", *(f"target {rank}" for rank in range(1, 10)), "check"]
    assert cell["broken"]["clean"] == 100 - record["cells"]["clean"]["top1"]
    assert 0 < record["metrics"]["top1"] == 100 - sum(cell["broken"].values()) <= pgd["metrics"]["top1"]
    assert cell["passes"]["forward"] - cell["passes"]["backward"] == 100 + min(16, cell["top1"]) * 51
    assert list(pgd["metrics"]) == ["top1"]
    assert "WARNING" not in printed


def test_a_table_tells_the_norms_and_the_two_forms_of_pgd_apart(trained_run):
    words = "suite=[cascade,pgd]", "suites.cascade.samples=30", "suites.pgd.samples=30", f"checkpoint={trained_run}"
    run("eval", *words, run_dir="run")
    run("eval", *words, "suites.cascade.norm=L2", "suites.pgd.early_stop=false", run_dir="run")
    early, last = records("run", "pgd")
    assert (early["protocol"]["early_stop"], "early_stop" in last["protocol"]) == (True, False)
    assert "top5" in last["metrics"]
    columns = {"pgd": ("early_stop=true", "early_stop=false"), "cascade": ("eps=4/255", "norm=L2 eps=0.5")}
    lines = [f"- {{name: {one}, suite: {suite}, where: {one}}}" for suite, wheres in columns.items() for one in wheres]
    Path("table.yaml").write_text("\n".join(["rows: [{name: RPC, where: attention=rpc}]", "columns:", *lines]))
    printed = run("report", "run", "--table", "table.yaml", "--format", "terminal")
    expected = [f"{one['metrics']['top1']:.2f}" for suite in columns for one in records("run", suite)]
    assert [word for word in printed.partition("\nRPC")[2].split() if word[0].isdigit()][:4] == expected
    assert "cascade L2 0.5" in run("report", "run")


@pytest.mark.parametrize(
    ("word", "fix"),
    [
        ("norm=L1", "choose from Linf, L2"),
        ("eps=4", "write 4/255"),
        ("eps=1/0", "such as 4/255"),
        ("source=run", "has no option 'source'"),
    ],
)
def test_a_bad_option_is_one_line(trained_run, word, fix):
    assert fix in mistake("eval", f"suites.cascade.{word}", suite="cascade", checkpoint=trained_run)


def test_a_killed_attack_goes_on_with_the_images_that_it_had_not_finished(trained_run, monkeypatch):
    words = "suite=cascade", "suites.cascade.samples=60", "batch_size=8", "data.workers=0", f"checkpoint={trained_run}"
    add, added, stop_after = Pool.add, [], 40

    def counting(pool, images, labels, indices):
        if len(added) == stop_after:
            raise ZeroDivisionError
        added.extend(indices)
        return add(pool, images, labels, indices)

    monkeypatch.setattr(Pool, "add", counting)
    monkeypatch.setattr(survival, "_SECONDS_BETWEEN_SAVES", 0)
    with pytest.raises(ZeroDivisionError):
        run("eval", *words, run_dir="killed")
    added, stop_after = [], None
    run("eval", *words, run_dir="killed")
    after_the_kill, added = len(added), []
    run("eval", *words, run_dir="unbroken")
    assert 32 < len(added) - after_the_kill <= 40
    (resumed,), (unbroken,) = records("killed"), records("unbroken")
    assert all(resumed[key] == unbroken[key] for key in ("metrics", "cells", "per_sample", "protocol"))
    assert all(file.is_file() for file in Path("killed/cells").iterdir())


@pytest.mark.slow
def test_three_ranks_give_one_ranks_record_also_with_fewer_survivors_than_ranks(trained_run):
    words = "suite=cascade", "suites.cascade.samples=20", "suites.cascade.eps=[2/255,5/255]", "data.workers=0"
    run("eval", *words, checkpoint=trained_run, run_dir="one")
    succeed("eval", *words, "trainer.accelerator=cpu", ranks=3, checkpoint=trained_run, run_dir="three")
    for one, three in zip(records("one"), records("three"), strict=True):
        assert (one["cells"]["attacked"], one["per_sample"]) == (three["cells"]["attacked"], three["per_sample"])
    assert 0 < one["per_sample"]["attacked"]["correct"].count("1") < 3


def test_the_cascade_finds_autoattacks_answer_on_a_published_network(sample_data):
    network = PublishedResNet(sample_data / "robust_cifar10/resnet2b.safetensors")
    test = ImageData(source="cifar10", root=str(sample_data / "cifar10")).validation()
    images = torch.stack([pil_to_tensor(test.decode(index)) for index in range(200)]) / 255
    search = MarginSearch(budget=2 / 255, targets=9, steps=20)
    fates = fates_of(network, images, torch.tensor(test.labels[:200]).long(), search, 128)
    assert sum(survived(fates)) == 110  # Standard AutoAttack leaves 55.0% of these.
