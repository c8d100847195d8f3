"""ProAttention (arXiv:2410.23182): a robust mean of the values, by iteratively reweighted least squares."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import dropout as drop
from torch.utils.checkpoint import checkpoint

from robust_attention import limits
from robust_attention.errors import UserError
from robust_attention.ops.arguments import at_least_float32, prepare
from robust_attention.ops.softmax import masked_weights, visible_keys
from robust_attention.options import (
    Count,
    InnerShare,
    Positive,
    PositiveShare,
    ShareBelowOne,
    require,
    require_choice,
)

# Each penalty, and the distances that it takes.
_PENALTIES = {"l1": (), "huber": ("delta",), "mcp": ("gamma",), "huber_mcp": ("gamma", "delta")}
_QUERIES_IN_A_CHUNK = 128


@dataclass(frozen=True)
class ProOptions:
    """`pro_attention` explains them."""

    penalty: str = "mcp"
    iterations: int = 3
    gamma: float = 4.0
    delta: float = 4.0
    eps: float = 0.01
    step: float = 1.0
    detach: bool = False

    def check(self, prefix: str = "") -> None:
        used = _PENALTIES[require_choice(f"{prefix}penalty", self.penalty, _PENALTIES)]
        require(f"{prefix}iterations", self.iterations, Count)
        limits.require_at_most(f"{prefix}iterations", self.iterations, limits.ITERATIONS, "the published models use 3")
        require(f"{prefix}eps", self.eps, InnerShare)
        require(f"{prefix}step", self.step, PositiveShare)
        require(f"{prefix}detach", self.detach, bool)
        for name in ("gamma", "delta"):
            value = require(prefix + name, getattr(self, name), Positive)
            if name not in used and value != getattr(ProOptions, name):
                raise UserError(f"The penalty {self.penalty} has no {name}; leave {prefix}{name} out.")
        if self.penalty == "huber_mcp" and self.gamma <= self.delta:
            raise UserError(
                f"The penalty huber_mcp needs gamma above delta, and they are {self.gamma:g} and {self.delta:g}; "
                f"lower {prefix}delta, or raise {prefix}gamma."
            )

    def unclipped(self, distance: Tensor) -> tuple[Tensor, float | None, float | None]:
        """The factor of a weight whose value lies so far from the estimate, and the limits that it is clipped to."""
        inverse = (distance + self.eps).reciprocal()
        if self.penalty == "l1":
            return inverse, 0.0, None
        if self.penalty == "huber":
            return self.delta * inverse, None, 1.0
        if self.penalty == "mcp":
            return inverse - 1 / self.gamma, self.eps, None
        return (self.gamma * inverse - 1) * (self.delta / (self.gamma - self.delta)), self.eps, 1.0


def pro_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    penalty: str = "mcp",
    iterations: int = 3,
    gamma: float = 4.0,
    delta: float = 4.0,
    eps: float = 0.01,
    step: float = 1.0,
    detach: bool = False,
    causal: bool = False,
    key_padding_mask: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """From z = A v, repeats: weigh each A_ij by w(‖z_i − v_j‖), normalise the rows, and average v again.

    Its memory is linear in the tokens: it works on chunks of queries, and repeats them in the backward pass.

    Args:
        penalty: with u = distance + eps, w is 1/u for "l1", min(1, δ/u) for "huber", max(eps, 1/u − 1/γ) for "mcp",
            and δ(γ/u − 1)/(γ − δ) within [eps, 1] for "huber_mcp".
        gamma, delta: distances between one head's values.
        step: how far z moves toward the new average.
        detach: cuts the gradient through the distances, as the authors' first release does.
        dropout: on the final weights.
    """
    options = ProOptions(penalty, iterations, gamma, delta, eps, step, detach)
    if not torch.compiler.is_compiling():
        options.check()
        require("dropout", dropout, ShareBelowOne)
    return attend(q, k, v, options, causal=causal, key_padding_mask=key_padding_mask, dropout=dropout)[0]


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: ProOptions,
    *,
    causal: bool,
    key_padding_mask: Tensor | None,
    dropout: float,
) -> tuple[Tensor, Tensor]:
    """The output, and the share of the real queries' visible weights that were clipped in the last iteration."""
    q, k, v = prepare(key_padding_mask, q=q, k=k, v=v)

    def chunk(queries: Tensor, keys: Tensor, values: Tensor, first: int) -> tuple[Tensor, Tensor]:
        padding = None if key_padding_mask is None else key_padding_mask[:, : keys.shape[2]]
        visible = visible_keys(queries, keys, causal=causal, key_padding_mask=padding, first=first)
        weights, clipped = final_weights(queries, keys, values, visible, options)
        if padding is not None:
            visible = visible & ~padding[:, None, first : first + queries.shape[2], None]
        counts = torch.stack([(clipped & visible).sum(), visible.expand_as(clipped).sum()])
        return drop(weights, dropout).to(values.dtype) @ values, counts

    recompute = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    parts = [
        checkpoint(chunk, *one, use_reentrant=False) if recompute else chunk(*one) for one in _chunks(q, k, v, causal)
    ]
    counts = torch.stack([part[1] for part in parts]).sum(0)
    return torch.cat([part[0] for part in parts], 2), counts[0] / counts[1].clamp_min(1)


def _chunks(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Iterator[tuple[Tensor, Tensor, Tensor, int]]:
    for first in range(0, q.shape[2], _QUERIES_IN_A_CHUNK):
        end = first + _QUERIES_IN_A_CHUNK
        seen = end if causal else k.shape[2]
        yield q[:, :, first:end], k[:, :, :seen], v[:, :, :seen], first


def final_weights(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, options: ProOptions) -> tuple[Tensor, Tensor]:
    """The weights that give the output from v, and which of them the last iteration clipped."""
    weights = start = masked_weights(q, k, visible)
    values = at_least_float32(v.detach() if options.detach else v)
    lengths, floor = values.square().sum(-1)[:, :, None], torch.finfo(values.dtype).eps
    with torch.autocast(q.device.type, enabled=False):
        for _ in range(options.iterations):
            z = (weights.detach() if options.detach else weights) @ values
            squared = z.square().sum(-1, keepdim=True) + lengths - (2 * z) @ values.mT
            # The floor gives the root a gradient where a row attends to one value.
            unclipped, lowest, highest = options.unclipped(squared.clamp_min(floor).sqrt())
            factors = unclipped.clamp(lowest, highest)
            scaled = start * factors
            scaled = scaled / scaled.sum(-1, keepdim=True).clamp_min(floor**2)
            weights = scaled if options.step == 1 else weights.lerp(scaled, options.step)
    return weights, factors != unclipped
