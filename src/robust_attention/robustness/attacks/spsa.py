"""SPSA (Uesato et al., arXiv:1802.05666): Adam on a gradient estimated from the logits alone."""

import torch
from torch import Tensor

from robust_attention.robustness.attacks.target import Target


def spsa(target: Target, eps: float, *, steps: int, probes: int, probe_size: float, lr: float) -> Tensor:
    """Each probe is two queries. An image is left alone once the model is fooled."""
    inputs, found = target.images.clone(), target.images.clone()
    optimiser = torch.optim.Adam([inputs], lr=lr)
    standing = (target.margin(inputs) >= 0).nonzero()[:, 0]
    for _ in range(steps):
        if not len(standing):
            break
        part = target.part(standing)
        inputs.grad = torch.zeros_like(inputs)
        inputs.grad[standing] = _estimate_gradient(part, inputs[standing], probes, probe_size)
        optimiser.step()
        inputs.copy_(target.project(inputs, eps))
        found[standing] = inputs[standing]
        standing = standing[part.margin(inputs[standing]) >= 0]
    return found


def _estimate_gradient(target: Target, inputs: Tensor, probes: int, probe_size: float) -> Tensor:
    total = torch.zeros_like(inputs)
    for _ in range(probes):
        direction = torch.where(target.uniform() < 0.5, -1.0, 1.0)
        ahead, behind = (target.margin(inputs + sign * probe_size * direction) for sign in (1, -1))
        total += (ahead - behind).nan_to_num(0, 0, 0).view(-1, 1, 1, 1) * direction
    return total / (2 * probe_size * probes)
