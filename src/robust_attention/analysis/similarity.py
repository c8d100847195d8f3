"""How alike two value matrices are. The first six scores are the reproduction study's (arXiv:2505.07908)."""

from functools import cached_property

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from robust_attention.analysis.kernel_pca import RESOLUTION, Values


def _unit(x: Tensor, dim: int | tuple[int, int]) -> Tensor:
    """No guard on the length: kernel-PCA values are as small as 1/g. A zero vector gives NaN, which is counted."""
    x = x / x.abs().amax(dim, keepdim=True)
    return x / torch.linalg.vector_norm(x, dim=dim, keepdim=True)


def _aligned_kernel(gram: Tensor) -> Tensor:
    gram = gram - gram.mean(1, keepdim=True)
    return _unit(gram - gram.mean(2, keepdim=True), (1, 2))


class Profile:
    """What the scores need of one matrix, [H, N, D], each part found once."""

    def __init__(self, values: Values) -> None:
        self.rows, self._matrix = _unit(values.matrix, 2), values.rescaled()[0]
        self._order = values.log_rows.argsort(dim=1, descending=True, stable=True).expand_as(values.matrix)
        self._graded = bool(values.log_rows.any())
        self.columns = _unit(self._matrix, 1)

    @cached_property
    def basis(self) -> Tensor:
        # With the large rows first, Householder's QR keeps the small ones accurate.
        q, r = torch.linalg.qr(self._matrix.gather(1, self._order).nan_to_num(0))
        pivots = r.diagonal(dim1=1, dim2=2).abs()
        spans = pivots.amin(1) > (0 if self._graded else RESOLUTION * pivots.amax(1))
        return torch.empty_like(q).scatter(1, self._order, q).where(spans[:, None, None], torch.nan)

    @cached_property
    def linear_kernel(self) -> Tensor:
        return _aligned_kernel(self._matrix @ self._matrix.mT)

    @cached_property
    def radial_kernel(self) -> Tensor:
        """Its σ² is the median of the squared distances that are not zero."""
        products = self._matrix @ self._matrix.mT
        lengths = products.diagonal(dim1=1, dim2=2)
        squared = (lengths[:, :, None] + lengths[:, None] - 2 * products).clamp_min(0)
        above = torch.ones(squared.shape[1:], dtype=torch.bool).triu(1)
        distinct = squared[:, above].where(squared[:, above] > 0, torch.nan)
        return _aligned_kernel((-squared / (2 * distinct.nanmedian(1).values[:, None, None])).exp())


def _matched(cosines: Tensor) -> Tensor:
    """The entries of the best one-to-one matching, for each head."""
    found = torch.full(cosines.shape[:2], torch.nan, dtype=cosines.dtype)
    for head, table in enumerate(cosines):
        if table.isfinite().all():
            found[head] = table[linear_sum_assignment(table.numpy(), maximize=True)]
    return found


def similarities(one: Profile, other: Profile) -> dict[str, Tensor]:
    """Each is [H]. The last four do not depend on the columns' signs, which an eigensolver chooses freely."""
    rows = one.rows @ other.rows.mT
    direct, optimal = rows.diagonal(dim1=1, dim2=2), _matched(rows)
    return {
        "direct_cosine": direct.mean(1),
        "direct_cosine_max": direct.amax(1),
        "optimal_cosine": optimal.mean(1),
        "optimal_cosine_max": optimal.amax(1),
        "linear_cka": (one.linear_kernel * other.linear_kernel).sum((1, 2)),
        "kernel_cka": (one.radial_kernel * other.radial_kernel).sum((1, 2)),
        "column_match": _matched((one.columns.mT @ other.columns).abs()).mean(1),
        "subspace_overlap": (one.basis.mT @ other.basis).square().sum((1, 2)) / one.basis.shape[2],
    }
