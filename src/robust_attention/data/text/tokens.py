"""Encodes a text once, into a file of token ids that every rank and worker maps into memory."""

import hashlib
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from robust_attention.caching import cache_lock, once
from robust_attention.data.text.corpus import Text
from robust_attention.data.text.words import END, UNKNOWN, Vocabulary, tokenise
from robust_attention.errors import UserError, first_line
from robust_attention.files import atomic_write, cache_folder, read_json, write_json
from robust_attention.hashing import digest

# Part of a cached file's name: raise it when the encoding changes.
_ENCODING = 1
_CHUNK = 1 << 18  # tokens in memory at once
_ID = np.dtype("<i4")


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

    def load() -> tuple[TokenStream, Vocabulary]:
        stream, facts = _cached(text, None, partial(_learn, text))
        return stream, Vocabulary(facts["words"])

    return once(("vocabulary", text.stamp()), load)


def encode(text: Text, vocabulary: Vocabulary) -> TokenStream:
    return _cached(text, vocabulary.fingerprint, partial(_apply, text, vocabulary))[0]


def _apply(text: Text, vocabulary: Vocabulary, out: BinaryIO) -> dict[str, Any]:
    unknowns = 0
    for tokens in _token_chunks(text):
        out.write(np.fromiter(vocabulary.encode(tokens), _ID, len(tokens)).data)
        unknowns += tokens.count(UNKNOWN)
    return {"written_unknowns": unknowns}


def _learn(text: Text, out: BinaryIO) -> dict[str, Any]:
    """One pass numbers words as they appear. A second, over `out`, swaps the numbers for ranks by frequency."""
    numbers: dict[str, int] = defaultdict(count().__next__)
    end, unknown, counts = numbers[END], numbers[UNKNOWN], np.zeros(2, np.int64)
    for tokens in _token_chunks(text):
        ids = np.fromiter(map(numbers.__getitem__, tokens), _ID, len(tokens))
        counts = np.pad(counts, (0, len(numbers) - len(counts))) + np.bincount(ids, minlength=len(numbers))
        out.write(ids.data)
    unknowns, counts[end] = int(counts[unknown]), counts.sum() + 1
    order = np.argsort(-counts, kind="stable")
    ranks = np.argsort(order).astype(_ID)
    for ids in _id_chunks(out):
        out.seek(-ids.nbytes, os.SEEK_CUR)
        out.write(ranks[ids].data)
    words = list(numbers)
    return {"written_unknowns": unknowns, "words": [words[number] for number in order]}


def _token_chunks(text: Text) -> Iterator[list[str]]:
    tokens: list[str] = []
    for line in text.lines():
        tokens += tokenise(line)
        if len(tokens) >= _CHUNK:
            yield tokens
            tokens = []
    yield tokens


def _id_chunks(stream: BinaryIO) -> Iterator[np.ndarray]:
    stream.seek(0)
    while content := stream.read(_CHUNK * _ID.itemsize):
        yield np.frombuffer(content, _ID)


def _cached(
    text: Text, vocabulary: str | None, write_ids: Callable[[BinaryIO], dict[str, Any]]
) -> tuple[TokenStream, dict[str, Any]]:
    file = cache_folder() / "tokens" / f"{digest([_ENCODING, text.stamp(), vocabulary], 24)}.npy"
    facts = _read_facts(file)
    if facts is None:
        try:
            with cache_lock(file, f"encode {text.name}"):
                facts = _read_facts(file) or _write(file, text, write_ids)
        except OSError as error:
            raise UserError(
                f"{text.name} cannot be encoded into {file.parent} ({error.strerror or first_line(error)}); "
                "set ROBUST_ATTENTION_CACHE to a folder with room, that you can write to."
            ) from error
    return TokenStream(file, facts["fingerprint"], facts["written_unknowns"]), facts


def _write(file: Path, text: Text, write_ids: Callable[[BinaryIO], dict[str, Any]]) -> dict[str, Any]:
    """The ids go through a scratch file, because NumPy's header needs their number."""
    with tempfile.TemporaryFile(dir=file.parent, prefix=".") as scratch:
        facts = write_ids(scratch)
        if not any(ids.any() for ids in _id_chunks(scratch)):
            raise UserError(f"{text.name} has no words; give a split with some text.")
        shape, content = (scratch.seek(0, os.SEEK_END) // _ID.itemsize,), hashlib.sha256()
        with atomic_write(file) as stream:
            np.lib.format.write_array_header_1_0(stream, {"descr": _ID.str, "fortran_order": False, "shape": shape})
            for ids in _id_chunks(scratch):
                stream.write(ids.data)
                content.update(ids.data)
    facts |= {"fingerprint": content.hexdigest()[:16], "bytes": file.stat().st_size}
    write_json(file.with_suffix(".json"), facts)
    return facts


def fingerprint(ids: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(ids, _ID).data).hexdigest()[:16]


def _read_facts(file: Path) -> dict[str, Any] | None:
    """None unless the ids and their facts are both whole."""
    try:
        facts = read_json(file.with_suffix(".json"))
        is_whole = facts.keys() >= {"fingerprint", "written_unknowns"} and facts.get("bytes") == file.stat().st_size
    except (UserError, OSError):
        return None
    return facts if is_whole else None
