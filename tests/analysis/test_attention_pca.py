from dataclasses import replace
from pathlib import Path

import pytest
import torch

from robust_attention.analysis.attention_pca import Problem, experiment, train_attention_pca
from tests.commands import mistake, read, run


def trained(**keys):
    run("pca", run_dir="run", **keys)
    return read("run/pca.json")


def test_every_random_start_finds_the_principal_axis():
    found = trained(starts=20)
    assert [found[key] for key in ("alignment", "norm", "risk")] == pytest.approx([1, 0.81650, 3.25], abs=1e-5)
    assert (found["converged_starts"], found["step"]) == (20, pytest.approx(1 / (8 * 0.5 * 9)))
    assert found["closed_form"]["curvatures"] == pytest.approx([0.6875, 1.25, 2, 2.25, 36])
    assert min(curve[0] for curve in found["curves"]["alignment"]) < 0.2
    assert [curve[-1] for curve in found["curves"]["oja_alignment"]] == pytest.approx([1] * 20)
    distances = [one["squared_distance"] for one in found["distances"]]
    assert distances[-1] < distances[0] / 10
    assert Path("run/pca.png").read_bytes().startswith(b"\x89PNG")


def test_the_vector_is_in_the_given_coordinates_and_oja_follows_its_equation():
    found = train_attention_pca(Problem(spectrum=[1, 3, 1.5], lam=0.5), starts=1, steps=300)
    assert [abs(x) for x in found["vector"]] == pytest.approx([0, 0.8165, 0], abs=1e-3)

    problem, start = Problem(), torch.tensor([[0.1, 0.5, -0.4, 0.3, 0.7]], dtype=torch.float64)
    w = torch.nn.functional.normalize(start * problem.sigma.sqrt())[0]
    for _ in range(2000):  # for a time of 0.4, on a clock that runs 2λσ₁ = 3 times as fast
        w = w + 3 * 0.0002 * (problem.sigma * w - (w @ (problem.sigma * w)) * w)
    found = experiment._oja(problem, start, torch.tensor([0.4], dtype=torch.float64))[0, 0]
    assert torch.cosine_similarity(found, w / problem.sigma.sqrt(), dim=0).item() == pytest.approx(1, abs=1e-5)


def test_the_spiked_wishart_case():
    found = trained(wishart=8, lam=0.1)
    assert (found["alignment"], found["norm"]) == pytest.approx((1, 0.58095), abs=1e-5)


@pytest.mark.parametrize(("length", "squared"), [(3, 0.30103), (10, 0.48189)])
def test_linear_attention_on_sampled_prompts_reaches_its_closed_form(length, squared):
    found = train_attention_pca(Problem(attention="linear", prompt_length=length), starts=2, steps=600)
    assert found["closed_form"]["norm"] ** 2 == pytest.approx(squared, abs=1e-5)
    for start in found["starts"]:
        assert (start["alignment"], start["norm"] ** 2) == pytest.approx((1, squared), rel=0.01)
        assert start["risk"] == pytest.approx(found["closed_form"]["risk"], abs=2 * start["risk_margin"])


@pytest.mark.parametrize(
    ("attention", "length", "risk"),
    [("softmax", 10, 3.03), ("softmax", 100, 3.33), ("softmax", 1000, 3.27), ("linear", 10, 3.83)],
)
def test_the_sampled_risk_at_the_infinite_prompts_minimiser(attention, length, risk):
    problem = Problem(attention=attention, prompt_length=length)
    tokens, _ = problem.draw(40_000 if length == 10 else 1000, length, torch.Generator().manual_seed(0))
    assert problem.sampled_risk(Problem().minimiser[None], tokens).mean().item() == pytest.approx(risk, abs=0.08)


def test_the_wishart_closed_form_is_the_mean_over_covariances():
    problem, mu = Problem(wishart=4, lam=0.1), torch.tensor([0.5, -0.4, 0.3, 0.2, 0.6], dtype=torch.float64)
    tokens, factors = replace(problem, prompt_length=2).draw(200_000, 2, torch.Generator().manual_seed(0))
    limit = 0.1 * (tokens @ mu)[..., None] * (factors.mT @ factors @ mu)[:, None]
    assert (tokens - limit).square().sum(2).mean().item() == pytest.approx(
        problem.closed_form_risk(mu).item(), rel=0.01
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("spectrum=[2,1,2]", "tied at 2"),
        ("wishart=4 spike=0", "tied at 0.5"),
        ("step=0.06", "less than 0.05556"),
        ("step=1e6 prompt_length=8", "too large to converge"),
        ("spectrum=[3,-1]", "give a number in"),
        ("prompt_length=2.5", "a number, or inf"),
        ("spike=3", "give wishart="),
    ],
)
def test_mistakes_are_named(words, message):
    assert message in mistake("pca", *words.split())


@pytest.mark.parametrize("length", ["inf", 4])
def test_too_few_steps_are_said(capsys, length):
    assert trained(steps=3, prompt_length=length)["converged_starts"] == 0
    assert "raise steps" in capsys.readouterr().err
