"""Trains the attention's one vector by gradient descent from random starts, beside what theory predicts."""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from robust_attention.analysis.attention_pca.problem import Problem
from robust_attention.errors import UserError
from robust_attention.options import Count, CountOrZero, Positive, require

_START_LENGTH = 0.1  # of the minimiser's
_TOKENS_IN_A_STEP, _FEWEST_PROMPTS = 4096, 8
_SAMPLED_STEPS, _MOST_STEPS = 1500, 50_000
_RISK_BATCHES, _DISTANCE_BATCHES = 100, 10
_LENGTHS = tuple(2**power for power in range(2, 13))
_CURVE_POINTS = 200
_AT_THE_MINIMISER = 1e-3
_ALIGNED = 0.995  # stands for convergence where the gradient is sampled


def train_attention_pca(
    problem: Problem, *, step: float | None = None, steps: int | None = None, starts: int = 8, seed: int = 0
) -> dict[str, Any]:
    """What `robust-attention pca` writes. `alignment`, `norm` and `risk` are the first start's, not the best one's."""
    exact, generator = (
        problem.prompt_length == math.inf,
        torch.Generator().manual_seed(require("seed", seed, CountOrZero)),
    )
    step, steps = _schedule(problem, step, steps)
    start = torch.randn(require("starts", starts, Count), len(problem.sigma), generator=generator, dtype=torch.float64)
    start *= _START_LENGTH * problem.minimiser.norm() / start.norm(dim=1, keepdim=True)

    def sampled_risk(mu: Tensor) -> Tensor:
        return problem.sampled_risk(mu, _batch(problem, int(problem.prompt_length), generator)[0])

    training_risk = problem.closed_form_risk if exact else lambda mu: sampled_risk(mu).mean(1)
    # Sampled gradients are noisy, so their second half shrinks the step to nothing.
    rates = [step * (1 if exact else min(1, 2 * (1 - done / steps))) for done in range(steps)]
    taken, path, risks = _descend(training_risk, start, rates)
    mu = path[-1]
    if exact:
        risk, margin = problem.closed_form_risk(mu), torch.zeros(starts)
    else:
        risk, margin = _mean_and_margin(torch.cat([sampled_risk(mu) for _ in range(_RISK_BATCHES)], 1))
    as_given = torch.tensor(problem.spectrum, dtype=torch.float64).argsort(descending=True, stable=True).argsort()
    figures = {
        "alignment": _alignment(mu),
        "norm": mu.norm(dim=1),
        "risk": risk,
        "risk_margin": margin,
        "vector": mu[:, as_given],
    }
    each = [{name: values[number].tolist() for name, values in figures.items()} for number in range(starts)]

    best = problem.minimiser
    reached = ((mu.abs() - best).norm(dim=1) < _AT_THE_MINIMISER * best.norm()).sum().item()
    aligned = (_alignment(mu) > _ALIGNED).sum().item()
    elapsed = torch.tensor([0, *rates], dtype=torch.float64).cumsum(0)[taken]
    return {
        **each[0],
        "formulas": "derived from the summary of arXiv:2605.18315; the paper's conventions may differ",
        "problem": asdict(problem),
        "step": step,
        "steps": steps,
        "converged_starts": reached if exact else aligned,
        "closed_form": {
            "applies": "exactly" if problem.has_closed_form else "to the infinite prompt",
            "norm": best.norm().item(),
            "risk": problem.closed_form_risk(best).item(),
            "curvatures": problem.curvatures.tolist(),
        },
        "starts": each,
        "curves": {
            "step": taken,
            "alignment": _alignment(path).T.tolist(),
            "oja_alignment": _alignment(_oja(problem, start, elapsed)).T.tolist(),
            "norm": path.norm(dim=2).T.tolist(),
            "risk": risks.T.tolist(),
        },
        "distances": list(_distances(problem, generator)),
    }


def _schedule(problem: Problem, step: float | None, steps: int | None) -> tuple[float, int]:
    """Descent settles only below 2 / the largest curvature: 1/(4λσ₁²) for an infinite prompt.

    A finite softmax is held to that too: its outputs are bounded, so a runaway vector would raise no alarm.
    """
    exact, (slowest, *_, steepest) = problem.prompt_length == math.inf, problem.curvatures.tolist()
    limit = 2 / steepest
    if step is None:
        step = limit / (2 if exact else 4)
    elif require("step", step, Positive) >= limit:
        raise UserError(f"step={step:g} is too large to converge; give less than {limit:.4g}, or leave it out.")
    if steps is None:
        steps = math.ceil(30 / max(step * slowest, 30 / _MOST_STEPS)) if exact else _SAMPLED_STEPS
    return step, require("steps", steps, Count)


def _descend(risk_of: Callable[[Tensor], Tensor], mu: Tensor, rates: list[float]) -> tuple[list[int], Tensor, Tensor]:
    """Some of the steps, evenly spread on a logarithmic axis, with their vectors and risks."""
    kept = {0, *(round(len(rates) ** (point / _CURVE_POINTS)) for point in range(_CURVE_POINTS + 1))}
    path, risks = [], []
    for done, rate in enumerate([*rates, 0]):
        with torch.enable_grad():
            risk = risk_of(mu := mu.detach().requires_grad_())
            (gradient,) = torch.autograd.grad(risk.sum(), mu)
        if not gradient.isfinite().all():
            raise UserError(f"step={rates[0]:.4g} is too large to converge here; give a quarter of it, or less.")
        if done in kept:
            path.append(mu.detach())
            risks.append(risk.detach())
        mu = mu - rate * gradient
    return sorted(kept), torch.stack(path), torch.stack(risks)


def _alignment(mu: Tensor) -> Tensor:
    return mu[..., 0].abs() / mu.norm(dim=-1)


def _oja(problem: Problem, start: Tensor, elapsed: Tensor) -> Tensor:
    """Oja's flow for w = Σ^½ μ points along exp(Σt) w₀. Its clock is set by gradient flow's factor 2λσ₁."""
    sigma = problem.sigma * (problem.wishart or 1)
    return start * (2 * problem.lam * sigma[0] * elapsed[:, None, None] * (sigma - sigma[0])).exp()


def _batch(problem: Problem, length: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    return problem.draw(max(_FEWEST_PROMPTS, _TOKENS_IN_A_STEP // length), length, generator)


def _mean_and_margin(values: Tensor) -> tuple[Tensor, Tensor]:
    """Over the last dimension, of independent prompts; the margin is half a 95% interval."""
    return values.mean(-1), 1.96 * values.std(-1) / math.sqrt(values.shape[-1])


def _distances(problem: Problem, generator: torch.Generator) -> Iterator[dict[str, float]]:
    """At the infinite prompt's minimiser."""
    mu = replace(problem, prompt_length=math.inf).minimiser
    for length in _LENGTHS:
        found = [problem.distance_to_limit(mu, *_batch(problem, length, generator)) for _ in range(_DISTANCE_BATCHES)]
        mean, margin = _mean_and_margin(torch.cat(found))
        yield {"prompt_length": length, "squared_distance": mean.item(), "margin": margin.item()}
