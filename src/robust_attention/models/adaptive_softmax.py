"""Adaptive softmax (Grave et al., arXiv:1609.04309), tied to the input embedding.

PyTorch's own layer cannot share one embedding among its clusters, and gives the tails no bias.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear, pad

_PADDING = -1


def cluster_edges(words: int, cutoffs: Sequence[int]) -> list[int]:
    return [0, *(cutoff for cutoff in cutoffs if cutoff < words), words]


def tail_rows(edges: Sequence[int], targets: Tensor, padded: bool = False) -> list[Tensor]:
    """For each tail, the places of its targets. `padded` leaves few lengths, as each needs its own CUDA graph."""
    found = [((targets >= start) & (targets < end)).nonzero()[:, 0] for start, end in pairwise(edges[1:])]
    unit = max(len(targets) // 128, 2)
    return [pad(rows, (0, unit - len(rows) % unit), value=_PADDING) for rows in found] if padded else found


def mark_tails_dynamic(rows: Sequence[Tensor]) -> None:
    """Tells `torch.compile` that these lengths vary. It would find that out one tail at a time, compiling for each."""
    for tail in rows:
        torch._dynamo.maybe_mark_dynamic(tail, 0)


class AdaptiveSoftmax(nn.Module):
    """Frequent words and one entry for each cluster of rarer ones make the head. The softmax is taken in float32."""

    def __init__(self, width: int, words: int, cutoffs: Sequence[int]) -> None:
        super().__init__()
        self.edges = cluster_edges(words, cutoffs)
        self.bias = nn.Parameter(torch.zeros(words))
        self.cluster_weight = nn.Parameter(torch.zeros(len(self.edges) - 2, width))
        self.cluster_bias = nn.Parameter(torch.zeros(len(self.edges) - 2))

    def _layers(self, embedding: Tensor) -> list[tuple[Tensor, Tensor]]:
        sizes = [end - start for start, end in pairwise(self.edges)]
        (weight, bias), *tails = zip(embedding.split(sizes), self.bias.split(sizes), strict=True)
        return [(torch.cat([weight, self.cluster_weight]), torch.cat([bias, self.cluster_bias])), *tails]

    def losses(
        self, hidden: Tensor, embedding: Tensor, targets: Tensor, rows: Sequence[Tensor] | None = None
    ) -> Tensor:
        """−log p of each target, from hidden [T, C] and targets [T]. A tail is computed only for its own rows.

        Given those `rows`, from `tail_rows`, nothing here waits for the device.
        """
        rows = tail_rows(self.edges, targets) if rows is None else rows
        head, *tails = self._layers(embedding)
        head_targets, total = targets, torch.zeros_like(targets, dtype=torch.float32)
        for cluster, (tail, (start, end)) in enumerate(zip(tails, pairwise(self.edges[1:]), strict=True)):
            own = rows[cluster].clamp_min(0)
            wanted = (targets[own] - start).masked_fill(rows[cluster] < 0, _PADDING)
            logits = linear(hidden[own], *tail).float()
            total = total.index_add(0, own, cross_entropy(logits, wanted, ignore_index=_PADDING, reduction="none"))
            head_targets = head_targets.masked_fill((targets >= start) & (targets < end), self.edges[1] + cluster)
        return total + cross_entropy(linear(hidden, *head).float(), head_targets, reduction="none")

    def forward(self, hidden: Tensor, embedding: Tensor) -> Tensor:
        """log p of every word, [..., V]."""
        head, *tails = (linear(hidden, *layer).float().log_softmax(-1) for layer in self._layers(embedding))
        frequent, clusters = head.split([self.edges[1], len(tails)], -1)
        return torch.cat([frequent, *(tail + clusters[..., index, None] for index, tail in enumerate(tails))], -1)
