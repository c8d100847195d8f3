"""L∞ attacks that follow the gradient, and the noise that they must beat."""

from torch import Tensor

from robust_attention.robustness.attacks.target import Target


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
