"""Rank-one attention on Gaussian tokens: its outputs, its risk, and their closed forms. All is in float64."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import torch
from annotated_types import Interval
from torch import Tensor

from robust_attention.errors import UserError
from robust_attention.options import (
    Count,
    NonNegative,
    OneOrMore,
    Positive,
    as_list,
    require,
    require_choice,
)

_TwoOrMore = Annotated[int, Interval(ge=2)]
_Sane = Annotated[float, Interval(ge=1e-12, le=1e12)]  # beyond it, the risk's fourth powers leave float64
_QUERIES = 16  # of each prompt; more would cost more than they steady the gradient
_Spectrum = OneOrMore[_Sane]


@dataclass(frozen=True, kw_only=True)
class Problem:
    """Tokens are N(0, Σ), and Σ has the eigenvalues `spectrum` along the coordinate axes.

    With `wishart=n`, each prompt draws its own Σ as a sum of n outer products of such tokens.
    """

    spectrum: Sequence[float] = (3, 1.5, 1, 0.5, 0.25)
    lam: float = 0.5
    prompt_length: float = math.inf
    attention: str = "softmax"
    wishart: int | None = None

    def __post_init__(self) -> None:
        values = sorted(as_list(require("spectrum", self.spectrum, _Spectrum)))
        if len(values) < 2:
            raise UserError(f"spectrum is {self.spectrum}; give two eigenvalues or more, as in [3,1.5,1].")
        if math.isclose(values[-1], values[-2]):
            raise UserError(
                f"The top eigenvalues are tied at {values[-1]:g}, so there is no first principal axis; raise one."
            )
        require("lam", self.lam, _Sane)
        require_choice("attention", self.attention, ("softmax", "linear"))
        if self.prompt_length != math.inf:
            require("prompt_length (a number, or inf)", self.prompt_length, _TwoOrMore)
        if self.wishart is not None:
            require("wishart", self.wishart, Count)

    @cached_property
    def sigma(self) -> Tensor:
        """Falling, so that the first coordinate is the principal axis."""
        return torch.tensor(sorted(self.spectrum, reverse=True), dtype=torch.float64)

    @property
    def has_closed_form(self) -> bool:
        return self.prompt_length == math.inf or (self.attention == "linear" and self.wishart is None)

    @property
    def _weights(self) -> tuple[float, float, float, float, float]:
        """Every closed form is c₀t − 2λ(c₁b + c₂at) + λ²a(c₃b + c₄at), with a = μᵀΣμ, b = μᵀΣ²μ and t = tr Σ."""
        if (n := self.wishart) is not None:
            return n, n * (n + 1), n, n * (n + 2) * (n + 3), n * (n + 2)
        if self.prompt_length == math.inf or not self.has_closed_form:
            return 1, 1, 0, 1, 0
        length = self.prompt_length
        return 1, (length + 1) / length, 1 / length, (length + 2) * (length + 3) / length**2, (length + 2) / length**2

    def closed_form_risk(self, mu: Tensor) -> Tensor:
        """Of vectors [..., d]. Without `has_closed_form`, it is the infinite prompt's."""
        sigma, lam, (c0, c1, c2, c3, c4) = self.sigma, self.lam, self._weights
        a, b, t = mu.square() @ sigma, mu.square() @ sigma.square(), sigma.sum()
        return c0 * t - 2 * lam * (c1 * b + c2 * a * t) + lam**2 * a * (c3 * b + c4 * a * t)

    @cached_property
    def minimiser(self) -> Tensor:
        """Of `closed_form_risk`, up to its sign."""
        (_, c1, c2, c3, c4), top, t = self._weights, self.sigma[0], self.sigma.sum()
        length = ((c1 * top + c2 * t) / (self.lam * top * (c3 * top + c4 * t))).sqrt()
        return length * torch.eye(len(self.sigma), dtype=torch.float64)[0]

    @cached_property
    def curvatures(self) -> Tensor:
        """The Hessian's eigenvalues at the minimiser, rising."""
        return torch.linalg.eigvalsh(torch.autograd.functional.hessian(self.closed_form_risk, self.minimiser))

    def draw(self, prompts: int, length: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Tokens [P, L, d], and for each prompt a factor F with Σ = FᵀF."""
        factors = self.sigma.sqrt().diag().expand(prompts, -1, -1)
        if self.wishart is not None:
            factors = _normal(prompts, self.wishart, len(self.sigma), generator=generator) @ factors
        return _normal(prompts, length, factors.shape[1], generator=generator) @ factors, factors

    def attend(self, mu: Tensor, tokens: Tensor) -> Tensor:
        """The outputs of each prompt's first tokens, [S, P, Q, d], for vectors [S, d]."""
        along = torch.einsum("pld,sd->spl", tokens, mu)
        scores = self.lam * along[..., :_QUERIES, None] * along[..., None, :]
        return (scores.softmax(3) if self.attention == "softmax" else scores / tokens.shape[1]) @ tokens

    def sampled_risk(self, mu: Tensor, tokens: Tensor) -> Tensor:
        """For each vector and prompt, [S, P]."""
        return (tokens[:, :_QUERIES] - self.attend(mu, tokens)).square().sum(3).mean(2)

    def distance_to_limit(self, mu: Tensor, tokens: Tensor, factors: Tensor) -> Tensor:
        """‖T − λΣμμᵀx‖² for one vector and each prompt. Its mean bounds W₂² between the two outputs' laws."""
        limit = self.lam * (tokens[:, :_QUERIES] @ mu)[..., None] * (factors.mT @ factors @ mu)[:, None]
        return (self.attend(mu[None], tokens)[0] - limit).square().sum(2).mean(1)


def _normal(*shape: int, generator: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float64)


def spiked_spectrum(dimension: int, noise: float, spike: float) -> list[float]:
    """Of ξ²I + θvvᵀ, where `noise` is ξ² and `spike` is θ."""
    require("dimension", dimension, _TwoOrMore)
    noise, spike = require("noise", noise, Positive), require("spike", spike, NonNegative)
    return [noise + spike, *[noise] * (dimension - 1)]
