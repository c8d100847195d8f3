"""Word-level tokens: text is split at white space, case is kept, and every line ends in `<eos>`."""

import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat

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
