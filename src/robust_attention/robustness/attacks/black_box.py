"""L∞ attacks that need no gradients: SPSA and Square."""

from bisect import bisect_left

import torch
from torch import Tensor

from robust_attention.robustness.attacks.runner import Target

# SPSA (Uesato et al., arXiv:1802.05666): Adam on a gradient estimated from the logits alone.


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


# The L∞ Square Attack (Andriushchenko et al., arXiv:1912.00049): a random search that needs only logits.


# The square's area halves after these many of 10,000 queries.
_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)


def square(target: Target, eps: float, *, queries: int, first_share: float) -> Tensor:
    """`first_share` is the part of the image that the first squares cover."""
    _, channels, height, width = target.images.shape
    stripes = torch.where(target.uniform(channels, 1, width) < 0.5, -eps, eps)
    standing = (target.margin(target.images) >= 0).view(-1, 1, 1, 1)
    found = target.project(target.images + standing * stripes, eps)
    margin = target.margin(found)
    draws = target.uniform(queries, 2 + channels)
    for query in range(1, queries):
        rows = (margin >= 0).nonzero()[:, 0]
        if not len(rows):
            break
        share = first_share / 2 ** bisect_left(_HALVINGS, query * 10_000 // queries)
        side = min(max(round((share * height * width) ** 0.5), 1), height, width)
        part = target.part(rows)
        proposal = _repaint(part, found[rows], eps, side, draws[rows, query])
        new_margin = part.margin(proposal)
        better = new_margin < margin[rows]
        found[rows[better]], margin[rows[better]] = proposal[better], new_margin[better]
    return found


def _repaint(target: Target, inputs: Tensor, eps: float, side: int, draws: Tensor) -> Tensor:
    """Move one square of each image to ±eps, with one sign for each channel."""

    def span(length: int, draw: Tensor) -> Tensor:
        offset = torch.arange(length, device=draw.device) - (draw[:, None] * (length - side + 1)).long()
        return (offset >= 0) & (offset < side)

    inside = span(inputs.shape[2], draws[:, 0])[:, None, :, None] & span(inputs.shape[3], draws[:, 1])[:, None, None]
    change = torch.where(draws[:, 2:, None, None] < 0.5, -eps, eps)
    one, other = (torch.where(inside, target.project(target.images + c, eps), inputs) for c in (change, -change))
    # A square that already has those signs would waste the query.
    return torch.where((one == inputs).flatten(1).all(1).view(-1, 1, 1, 1), other, one)
