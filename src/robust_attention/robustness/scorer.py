"""Where and how cells are scored."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import Dataset

from robust_attention.data.loading import make_loader
from robust_attention.progress import with_progress
from robust_attention.robustness.ranks import Ranks


@dataclass(frozen=True)
class Scorer:
    ranks: Ranks
    batch_size: int = 128
    workers: int = 0
    dtype: torch.dtype = torch.float32
    tf32: bool = False

    def own_batches(self, samples: Dataset[Any], indices: Sequence[int], title: str) -> Iterable[Any]:
        """This rank's share of those samples. None is repeated to even out the ranks."""
        own = indices[self.ranks.index :: self.ranks.count]
        loader = make_loader(samples, own, self.batch_size, self.workers, self.ranks.device)
        return loader if self.ranks.index else with_progress(loader, title, len(loader))
