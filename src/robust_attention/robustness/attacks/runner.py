"""Runs an attack on a batch, in the right space and against the right model. Has the gradient attacks, and noise."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from robust_attention.hashing import derive_seed
from robust_attention.models.classifier import ImageModel


@dataclass(frozen=True)
class Target:
    """A batch under attack. Each image has its own generator, so its fate does not depend on the batch."""

    model: Callable[[Tensor], Tensor]
    images: Tensor
    labels: Tensor
    generators: Sequence[torch.Generator]
    bounds: tuple[float, float] = (0.0, 1.0)

    def part(self, rows: Tensor) -> "Target":
        generators = [self.generators[row] for row in rows.tolist()]
        return Target(self.model, self.images[rows], self.labels[rows], generators, self.bounds)

    def uniform(self, *shape: int) -> Tensor:
        """[B, *shape] in [0, 1); by default of the images' shape."""
        size = shape or self.images.shape[1:]
        return torch.stack([torch.rand(size, generator=one, device=self.images.device) for one in self.generators])

    def project(self, inputs: Tensor, eps: float) -> Tensor:
        return project(inputs, self.images, eps, bounds=self.bounds)

    def gradient(self, inputs: Tensor) -> Tensor:
        """Of each image's cross-entropy."""
        return self.logits_and_gradient(inputs)[1]

    def logits_and_gradient(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            inputs = inputs.detach().requires_grad_()
            logits = self.model(inputs)
            return logits.detach(), input_gradient(cross_entropy(logits, self.labels, reduction="sum"), inputs)

    @torch.no_grad()
    def margin(self, inputs: Tensor) -> Tensor:
        return margins(self.model(inputs), self.labels)


def margins(logits: Tensor, labels: Tensor) -> Tensor:
    """The true logit less the best other one: negative once the model is fooled."""
    return logits.gather(1, labels[:, None])[:, 0] - logits.scatter(1, labels[:, None], -torch.inf).amax(1)


def input_gradient(loss: Tensor, inputs: Tensor) -> Tensor:
    """Zero where the model gives none, or none that is finite."""
    if not loss.requires_grad:
        return torch.zeros_like(inputs)
    return torch.autograd.grad(loss, inputs, materialize_grads=True)[0].nan_to_num(0, 0, 0)


def project(
    inputs: Tensor, images: Tensor, budget: float, norm: str = "Linf", bounds: tuple[float, float] = (0.0, 1.0)
) -> Tensor:
    """Valid images within the budget of the originals, in L∞ or L2."""
    if norm == "L2":
        change = inputs - images
        return (images + change * (budget / lengths(change)).clamp(max=1)).clamp(*bounds)
    return inputs.clamp(images - budget, images + budget).clamp(*bounds)


def lengths(values: Tensor) -> Tensor:
    """Each image's L2 norm, [B, 1, 1, 1]. It is above 0, so that one can divide by it."""
    return torch.linalg.vector_norm(values, dim=(1, 2, 3), keepdim=True).clamp(min=1e-30)


def image_generators(seed: int, indices: Sequence[int], device: torch.device) -> list[torch.Generator]:
    return [torch.Generator(device).manual_seed(derive_seed("attack", seed, index)) for index in indices]


def noise(target: Target, eps: float) -> Tensor:
    return target.project(target.images + eps * (2 * target.uniform() - 1), eps)


def fgsm(target: Target, eps: float) -> Tensor:
    """Goodfellow et al., arXiv:1412.6572."""
    return pgd(target, eps, steps=1, step_size=1.0, random_start=False)


def pgd(target: Target, eps: float, *, steps: int, step_size: float, random_start: bool) -> Tensor:
    """Madry et al., arXiv:1706.06083. `step_size` is a share of `eps`."""
    inputs = noise(target, eps) if random_start else target.images
    for _ in range(steps):
        inputs = target.project(inputs + step_size * eps * target.gradient(inputs).sign(), eps)
    return inputs


def patch_sums(values: Tensor, patch_size: int) -> Tensor:
    """From [B, C, H, W] to [B, patches], row by row."""
    return values.sum(1).unfold(1, patch_size, patch_size).unfold(2, patch_size, patch_size).sum((3, 4)).flatten(1)


NORMS = {"L1": 1.0, "L2": 2.0, "Linf": torch.inf}
# Foolbox needs finite bounds. No normalised pixel comes near these.
_UNBOUNDED = (-1e4, 1e4)


@dataclass(frozen=True, kw_only=True)
class AttackRunner:
    perturb: Callable[[Target, float], Tensor]
    norm: str
    budget: float
    seed: int
    check_gradients: bool = False
    normalised: bool = False
    source: ImageModel | None = None  # for a transfer attack
    patch_size: int | None = None  # if given, the budget counts the patches that change

    def __call__(self, model: Any, images: Tensor, labels: Tensor, indices: list[int]) -> tuple[Tensor, Tensor | None]:
        if self.source is not None:
            model = model.around(self.source.to(images.device).requires_grad_(False))
        generators = image_generators(self.seed, indices, images.device)
        target = Target(model, images, labels, generators)
        flat = ~target.gradient(images).flatten(1).any(1) if self.check_gradients else None
        if not self.normalised:
            return self._within_budget(target), flat

        # The RPC authors' protocol: the budget is on normalised values, nothing is clipped, and the attack
        # pushes away from the model's own prediction.
        def to_pixels(inputs: Tensor) -> Tensor:
            return inputs * model.model.std + model.model.mean

        with torch.no_grad():
            predicted = torch.where(labels < 0, labels, model(images).argmax(1))  # Unlabelled pixels stay so.
        inputs = model.model.normalise(images)
        target = Target(lambda x: model(to_pixels(x)), inputs, predicted, generators, _UNBOUNDED)
        return to_pixels(self._within_budget(target)), flat

    def _within_budget(self, target: Target) -> Tensor:
        found = self.perturb(target, self.budget)
        require_within_budget(found, target.images, self.budget, self.norm, target.bounds, self.patch_size)
        return found


def require_within_budget(
    found: Tensor,
    images: Tensor,
    budget: float,
    norm: str,
    bounds: tuple[float, float] = (0.0, 1.0),
    patch_size: int | None = None,
) -> None:
    change = found.double() - images.double()
    if patch_size is None:
        size = torch.linalg.vector_norm(change.flatten(1), NORMS[norm], dim=1).max().item()
    else:
        size = (patch_sums(change.abs(), patch_size) != 0).sum(1).max().item()
    if not (size <= budget * 1.001 + 1e-6 and bounds[0] - 1e-6 <= found.min() and found.max() <= bounds[1] + 1e-6):
        raise RuntimeError(f"The attack left its {norm} budget of {budget:g} ({size:g}), or the range.")
