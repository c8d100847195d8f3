"""Cuts a stream of tokens into windows in which every token but the first is a target exactly once."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

NOT_SCORED = -1


@dataclass(frozen=True, eq=False)
class Windows(Dataset[tuple[Tensor, Tensor]]):
    """Each window starts `stride` after the one before, and scores only the targets that are new in it.

    With `stride == context` they are disjoint segments. The last one is filled up on the right, where a causal
    model does not look.
    """

    tokens: np.ndarray
    context: int
    stride: int

    def __len__(self) -> int:
        beyond_first = max(len(self.tokens) - 1 - self.context, 0)
        return 1 + -(-beyond_first // self.stride)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        span = torch.from_numpy(self.tokens[index * self.stride :][: self.context + 1].astype(np.int64))
        inputs, targets = torch.zeros(self.context, dtype=torch.int64), torch.full((self.context,), NOT_SCORED)
        inputs[: len(span) - 1], targets[: len(span) - 1] = span[:-1], span[1:]
        if index:
            targets[: self.context - self.stride] = NOT_SCORED
        return inputs, targets
