"""The Word Swap attack of the Elliptical Attention paper (arXiv:2406.13770), with a seed."""

import re
from collections.abc import Iterable, Iterator
from itertools import count
from typing import NamedTuple

import numpy as np

from robust_attention.data.sampling import fixed_order
from robust_attention.data.text.words import END, UNKNOWN, Vocabulary, tokenise, whole_lines

REPLACEMENT = "AAA"


class Swapped(NamedTuple):
    """For each token: its id, whether it is a word, and whether it was swapped."""

    ids: np.ndarray
    words: np.ndarray
    swapped: np.ndarray


def _choose(lines: Iterable[str], rate: float, seed: int) -> Iterator[tuple[str, list[bool], set[int]]]:
    """Each line, which of its tokens are words, and the places of those that are swapped.

    A line loses max(1, ⌊rate × words⌋) of its words that are no stop words. Punctuation is no word.
    """
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    spared = ENGLISH_STOP_WORDS | {UNKNOWN, REPLACEMENT.lower()}
    for number, line in enumerate(whole_lines(lines)):
        tokens = tokenise(line)
        is_word = [token != END and any(map(str.isalnum, token)) for token in tokens]
        open_to_it = [place for place, token in enumerate(tokens) if is_word[place] and token.lower() not in spared]
        order = fixed_order(len(open_to_it), "word_swap", seed, number)
        yield line, is_word, {open_to_it[index] for index in order[: max(1, int(rate * sum(is_word)))]}


def swap_words(lines: Iterable[str], vocabulary: Vocabulary, rate: float, seed: int) -> Swapped:
    ids: list[int] = []
    words: list[bool] = []
    swapped: list[bool] = []
    for line, is_word, chosen in _choose(lines, rate, seed):
        tokens = tokenise(line)
        ids += vocabulary.encode(REPLACEMENT if place in chosen else token for place, token in enumerate(tokens))
        words += is_word
        swapped += (place in chosen for place in range(len(tokens)))
    return Swapped(np.array(ids, np.int32), np.array(words), np.array(swapped))


def swap_words_in_text(lines: Iterable[str], rate: float, seed: int) -> Iterator[str]:
    """The lines with the same words swapped, and their spaces as they were, for a model with its own tokenizer."""
    for line, _, chosen in _choose(lines, rate, seed):
        parts, places = re.split(r"(\S+)", line), count()
        yield "".join(REPLACEMENT if part.strip() and next(places) in chosen else part for part in parts)
