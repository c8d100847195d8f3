"""Attacks that Foolbox and pyautoattack carry out."""

import logging
import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robust_attention.robustness.attacks.runner import Target


class _AsModule(nn.Module):
    def __init__(self, model: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self.training = model, False

    def forward(self, images: Tensor) -> Tensor:
        # Both libraries fail on logits that are cut off from their input.
        return self.model(images) + 0 * images.flatten(1)[:, :1]


def _foolbox() -> Any:
    os.environ.setdefault("GIT_PYTHON_REFRESH", "quiet")  # Its model zoo would insist on git.
    import foolbox

    return foolbox


def _run_foolbox(attack: Any, target: Target, radius: float) -> tuple[Tensor, Tensor, Tensor]:
    model = _foolbox().PyTorchModel(_AsModule(target.model), target.bounds, target.images.device)
    with torch.enable_grad():
        return attack(model, target.images, target.labels, epsilons=radius)


def foolbox_pgd(target: Target, eps: float, *, steps: int, step_size: float, random_start: bool) -> Tensor:
    """The baseline of `bench pgd`."""
    attack = _foolbox().attacks.LinfPGD(rel_stepsize=step_size, steps=steps, random_start=random_start)
    return _run_foolbox(attack, target, eps)[1].detach()


def _row_quantiles(rows: Tensor, quantile: float) -> Tensor:
    """`np.quantile(rows, quantile, axis=1)`, with the selection done on the rows' device.

    NumPy gets only the two values that each quantile lies between, so that it rounds as it would on the whole row.
    """
    position = (rows.shape[1] - 1) * quantile
    below = math.floor(position)
    top = rows.topk(rows.shape[1] - below, sorted=False).values
    neighbours = top.topk(min(2, top.shape[1]), largest=False).values
    quantiles = torch.from_numpy(np.quantile(neighbours.cpu().numpy(), position - below, axis=1)).to(rows.device)
    return quantiles.masked_fill(top.isnan().any(1), torch.nan)


def _sparse_direction(gradients: Tensor, images: Tensor, bounds: tuple[float, float], quantile: float) -> Tensor:
    """The signs of each image's largest gradients, scaled to an L1 norm of 1. A pixel cannot move past a bound."""
    blocked = torch.where(gradients < 0, images == bounds[0], images == bounds[1]) & ~gradients.isnan()
    rows = gradients.masked_fill(blocked, 0).flatten(1)
    sizes = rows.abs()
    signs = torch.where(sizes >= _row_quantiles(sizes, quantile)[:, None], rows.sign(), 0)
    return (signs / signs.abs().sum(1, keepdim=True).clamp(min=1)).view(gradients.shape)


def sparse_l1_descent(target: Target, radius: float, *, steps: int, step_size: float, quantile: float) -> Tensor:
    """Tramèr and Boneh, arXiv:1904.13000. `step_size` is a share of `radius`."""
    attack = _foolbox().attacks.SparseL1DescentAttack(quantile=quantile, rel_stepsize=step_size, steps=steps)

    def normalize(gradients: Any, *, x: Any, bounds: tuple[float, float]) -> Any:
        return type(gradients)(_sparse_direction(gradients.raw, x.raw, bounds, quantile))

    # Foolbox's own step copies every gradient to the host, and takes its quantile on one core.
    attack.normalize = normalize
    return _run_foolbox(attack, target, radius)[1].detach()


def carlini_wagner(
    target: Target,
    radius: float,
    *,
    steps: int,
    searches: int,
    lr: float,
    first_constant: float,
    confidence: float,
) -> Tensor:
    """Carlini and Wagner, arXiv:1608.04644. It seeks the nearest fooling image, which is then cut to `radius`."""
    # Stopping early would depend on the whole batch's loss.
    attack = _foolbox().attacks.L2CarliniWagnerAttack(searches, steps, lr, confidence, first_constant, False)
    nearest, within_radius, _ = _run_foolbox(attack, target, radius)
    # Foolbox returns a black image where it found nothing.
    found = nearest.flatten(1).any(1).view(-1, 1, 1, 1)
    return torch.where(found, within_radius, target.images).detach()


def autoattack(target: Target, eps: float) -> Tensor:
    """Croce and Hein, arXiv:2003.01690: the standard version. It draws for a whole batch at a time."""
    from pyautoattack import AutoAttack

    device = target.images.device
    attack = AutoAttack(_AsModule(target.model), eps=eps, seed=target.generators[0].initial_seed(), device=device)
    with torch.no_grad():
        other_classes = target.model(target.images[:1]).shape[1] - 1
    for targeted in (attack.apgd_targeted, attack.fab):
        targeted.n_target_classes = min(targeted.n_target_classes, other_classes)
    # It would repeat its advice for every batch; the record has our own check of the gradients.
    attack.logger.setLevel(logging.ERROR)
    with torch.enable_grad():
        found, _ = attack.run_standard_evaluation(target.images, target.labels, batch_size=len(target.images))
    return target.project(found.detach(), eps)
