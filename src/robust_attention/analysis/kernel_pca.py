"""Kernel PCA of one sample's keys (Teo and Nguyen, arXiv:2406.13762), for all heads at once.

Tensors are [H, N, D] in float64. Whatever could overflow is kept as a logarithm beside a tensor of modest size.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

LN10 = math.log(10)
# An eigenvalue so far below the matrix's scale is rounding, and its eigenvector is noise.
RESOLUTION = 1e-12

_SMALLEST_LOG = math.log(torch.finfo(torch.float64).tiny) / 2


class Values(NamedTuple):
    """`matrix` with row j multiplied by exp(`log_rows`[j])."""

    matrix: Tensor
    log_rows: Tensor  # [H, N, 1]

    @classmethod
    def plain(cls, matrix: Tensor) -> "Values":
        return cls(matrix, torch.zeros_like(matrix[..., :1]))

    def rescaled(self, log_factor: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
        """With each row times exp(`log_factor`), and all divided by the largest factor; and that one's logarithm."""
        logs = self.log_rows + log_factor
        largest = logs.amax(1, keepdim=True)
        return self.matrix * (logs - largest).exp(), largest


def logits(q: Tensor, k: Tensor) -> Tensor:
    return q @ k.mT / math.sqrt(k.shape[-1])


def standardised(k: Tensor) -> Tensor:
    """Each key over its own features, as the original paper's script has it."""
    return (k - k.mean(-1, keepdim=True)) / k.std(-1, keepdim=True).clamp_min(1e-300)


def _centred(log_gram: Tensor) -> tuple[Tensor, Tensor]:
    """J exp(·) J divided by the largest entry of exp(·), and that entry's logarithm."""
    largest = log_gram.amax((1, 2), keepdim=True)
    gram = (log_gram - largest).exp().nan_to_num(0)
    gram = gram - gram.mean(1, keepdim=True)
    return gram - gram.mean(2, keepdim=True), largest


def log10_spectrum(k: Tensor, normalised: bool) -> Tensor:
    """The top D eigenvalues of the centred Gram matrix, [H, D]. Those lost in rounding are given at that floor."""
    log_gram = logits(k, k)
    if normalised:
        log_g = log_gram.logsumexp(2, keepdim=True)
        log_gram = log_gram - log_g - log_g.mT
    gram, log_scale = _centred(log_gram)
    top = torch.linalg.eigvalsh(gram).flip(1)[:, : k.shape[2]]
    return (top.maximum(RESOLUTION * top[:, :1].clamp_min(1)).log() + log_scale[:, 0]) / LN10


@dataclass(frozen=True)
class KernelPca:
    keys: Tensor

    @cached_property
    def log_g(self) -> Tensor:
        """[H, N, 1]."""
        return logits(self.keys, self.keys).logsumexp(2, keepdim=True)

    @cached_property
    def _gram(self) -> tuple[Tensor, Tensor]:
        return _centred(logits(self.keys, self.keys) - self.log_g - self.log_g.mT)

    @cached_property
    def _top(self) -> tuple[Tensor, Tensor]:
        eigenvalues, eigenvectors = torch.linalg.eigh(self._gram[0])
        width = self.keys.shape[2]
        return eigenvalues.flip(1)[:, :width], eigenvectors.flip(2)[..., :width]

    @cached_property
    def resolved(self) -> Tensor:
        """[H]: whether float64 determines all D of a head's axes."""
        eigenvalues, log_rows = self._top[0], self.values.log_rows[..., 0].sort(descending=True).values
        distinct = eigenvalues[:, -1] > RESOLUTION * eigenvalues[:, 0].clamp_min(1)
        return distinct & (log_rows[:, eigenvalues.shape[1] - 1] - log_rows[:, 0] > _SMALLEST_LOG)

    @cached_property
    def values(self) -> Values:
        """G A, with eigenvectors of length 1, as in the reproduction study. A is centred already."""
        return Values(self._top[1], -self.log_g)

    @property
    def orthonormal_values(self) -> Values:
        """Scaled so that their axes in feature space have length 1."""
        eigenvalues, eigenvectors = self._top
        return Values(eigenvectors / eigenvalues[:, None].sqrt(), -self.log_g - self._gram[1] / 2)

    def eigenvector_scores(self, values: Values) -> dict[str, Tensor]:
        """How nearly the columns of J G⁻¹ V are eigenvectors; means over the columns, [H]."""
        gram, log_scale = self._gram
        vectors, _ = values.rescaled(self.log_g)
        vectors = vectors - vectors.mean(1, keepdim=True)
        image, tokens = gram @ vectors, vectors.shape[1]
        rayleigh = (vectors * image).sum(1, keepdim=True) / vectors.square().sum(1, keepdim=True)
        gamma, pairs = image / (tokens * vectors), tokens * (tokens - 1) / 2
        # In sorted order, a sum over pairs is one over tokens.
        signs = torch.arange(1 - tokens, tokens, 2, device=gamma.device)[:, None]
        absolute = (gamma.sort(1).values * signs).sum(1) / pairs
        # |a − b| / max(|a|, |b|) = 1 − a / b, where b is the larger in size.
        growing = gamma.gather(1, gamma.abs().argsort(1))
        relative = 1 - (growing.cumsum(1)[:, :-1] / growing[:, 1:]).sum(1) / pairs
        return {
            "gamma_absolute": absolute.mean(1) * log_scale.flatten().exp(),
            "gamma_relative": relative.mean(1),
            "eigenvector_residual": ((image - rayleigh * vectors).norm(dim=1) / image.norm(dim=1)).mean(1),
        }
