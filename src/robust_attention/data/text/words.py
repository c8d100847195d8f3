"""Word-level tokens, and the windows that a stream of them is cut into."""

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from robust_attention.hashing import digest

END = "<eos>"
UNKNOWN = "<unk>"


def split_lines(text: str) -> Iterator[str]:
    """As a file is read: only \\n, \\r\\n and \\r end a line, and the last line needs no end."""
    return io.StringIO(text, newline=None)


class LinePart(str):
    """Whole words from a long line that continues."""


def whole_lines(parts: Iterable[str]) -> Iterator[str]:
    pending = []
    for part in parts:
        pending.append(part)
        if not isinstance(part, LinePart):
            yield " ".join(pending)
            pending = []


def tokenise(line: str) -> list[str]:
    return line.split() if isinstance(line, LinePart) else [*line.split(), END]


class Vocabulary:
    """`<eos>` first, then words by falling frequency, which the adaptive softmax relies on."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words = tuple(words)
        self.ids = {word: index for index, word in enumerate(words)}
        self.fingerprint = digest(self.words)

    def __len__(self) -> int:
        return len(self.words)

    def encode(self, tokens: Iterable[str]) -> Iterator[int]:
        return map(self.ids.get, tokens, repeat(self.ids[UNKNOWN]))


NOT_SCORED = -1


@dataclass(frozen=True, eq=False)
class Windows(Dataset[tuple[Tensor, Tensor]]):
    """Each window starts `stride` after the one before, and scores only the targets that are new in it.

    With `stride == context` they are disjoint segments. The last one is filled up on the right, where a causal
    model does not look. With `bos`, that token takes the place of each window's first input.
    """

    tokens: np.ndarray
    context: int
    stride: int
    bos: int | None = None

    def __len__(self) -> int:
        beyond_first = max(len(self.tokens) - 1 - self.context, 0)
        return 1 + -(-beyond_first // self.stride)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        span = torch.from_numpy(self.tokens[index * self.stride :][: self.context + 1].astype(np.int64))
        inputs, targets = torch.zeros(self.context, dtype=torch.int64), torch.full((self.context,), NOT_SCORED)
        inputs[: len(span) - 1], targets[: len(span) - 1] = span[:-1], span[1:]
        if index:
            targets[: self.context - self.stride] = NOT_SCORED
        if self.bos is not None:
            inputs[0] = self.bos
        return inputs, targets
