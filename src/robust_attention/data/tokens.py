"""Encodes a text once, into a file of token ids that every rank and worker maps into memory."""

import hashlib
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from robust_attention.data.corpus import Text
from robust_attention.errors import UserError, first_line
from robust_attention.files import atomic_write, cache_folder, read_json, write_json
from robust_attention.hashing import digest
from robust_attention.vocabulary import END, UNKNOWN, Vocabulary, tokenise

# Part of a cached file's name: raise it when the encoding changes.
_ENCODING = 1
# NumPy widens indices to 64 bits, so a whole corpus at once would triple its memory.
_CHUNK = 1 << 22


@dataclass(frozen=True)
class TokenStream:
    """Holds a path, not an array, so that a spawned worker gets no copy."""

    file: Path
    fingerprint: str  # of the ids
    written_unknowns: int  # how often the text itself has `<unk>`

    @property
    def ids(self) -> np.ndarray:
        return np.load(self.file, mmap_mode="r")


def encode_for_training(text: Text) -> tuple[TokenStream, Vocabulary]:
    """The vocabulary is that of this text alone."""
    stream, facts = _cached(text, None, lambda: _learn(text.lines()))
    return stream, Vocabulary(facts["words"])


def encode(text: Text, vocabulary: Vocabulary) -> TokenStream:
    return _cached(text, vocabulary.fingerprint, lambda: _apply(text.lines(), vocabulary))[0]


def _apply(lines: Iterable[str], vocabulary: Vocabulary) -> tuple[np.ndarray, dict[str, Any]]:
    ids, unknowns = array("i"), 0
    for tokens in map(tokenise, lines):
        ids.extend(vocabulary.encode(tokens))
        unknowns += tokens.count(UNKNOWN)
    return np.frombuffer(ids, np.int32), {"written_unknowns": unknowns}


def _learn(lines: Iterable[str]) -> tuple[np.ndarray, dict[str, Any]]:
    """One pass numbers words as they appear; then the numbers are swapped for ranks by frequency."""
    numbers: dict[str, int] = defaultdict(count().__next__)
    end, unknown, buffer = numbers[END], numbers[UNKNOWN], array("i")
    for line in lines:
        buffer.extend(map(numbers.__getitem__, tokenise(line)))
    ids = np.frombuffer(buffer, np.int32)
    chunks = np.split(ids, range(_CHUNK, len(ids), _CHUNK))
    counts = np.sum([np.bincount(chunk, minlength=len(numbers)) for chunk in chunks], axis=0)
    unknowns, counts[end] = int(counts[unknown]), len(ids) + 1
    order = np.argsort(-counts, kind="stable")
    ranks = np.argsort(order)
    for chunk in chunks:
        chunk[:] = ranks[chunk]
    words = list(numbers)
    return ids, {"written_unknowns": unknowns, "words": [words[number] for number in order]}


def _cached(
    text: Text, vocabulary: str | None, make: Callable[[], tuple[np.ndarray, dict[str, Any]]]
) -> tuple[TokenStream, dict[str, Any]]:
    file = cache_folder() / "tokens" / f"{digest([_ENCODING, text.stamp(), vocabulary], 24)}.npy"
    facts_file = file.with_suffix(".json")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        # Ranks that start together wait for the first one's file.
        with FileLock(file.with_suffix(".lock")):
            if not _is_whole(file, facts_file):
                ids, facts = make()
                if not ids.any():
                    raise UserError(f"{text.name} has no words; give a split with some text.")
                with atomic_write(file) as stream:
                    np.save(stream, ids)
                write_json(facts_file, facts | {"fingerprint": fingerprint(ids), "bytes": file.stat().st_size})
    except OSError as error:
        raise UserError(
            f"{text.name} cannot be encoded ({first_line(error)}); set ROBUST_ATTENTION_CACHE to a folder with room."
        ) from error
    facts = read_json(facts_file)
    return TokenStream(file, facts["fingerprint"], facts["written_unknowns"]), facts


def fingerprint(ids: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(ids, "<i4").data).hexdigest()[:16]


def _is_whole(file: Path, facts_file: Path) -> bool:
    try:
        return read_json(facts_file)["bytes"] == file.stat().st_size
    except (UserError, OSError):
        return False
