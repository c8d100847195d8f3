"""The Word Swap attack of the Elliptical Attention paper (arXiv:2406.13770), with a seed."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from robust_attention.data.subsets import fixed_order
from robust_attention.vocabulary import END, UNKNOWN, Vocabulary, tokenise, whole_lines

REPLACEMENT = "AAA"


class Swapped(NamedTuple):
    """For each token: its id, whether it is a word, and whether it was swapped."""

    ids: np.ndarray
    words: np.ndarray
    swapped: np.ndarray


def swap_words(lines: Iterable[str], vocabulary: Vocabulary, rate: float, seed: int) -> Swapped:
    """Each line loses max(1, ⌊rate × words⌋) of its words that are no stop words. Punctuation is no word."""
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    spared = ENGLISH_STOP_WORDS | {UNKNOWN, REPLACEMENT.lower()}
    ids: list[int] = []
    words: list[bool] = []
    swapped: list[bool] = []
    for number, tokens in enumerate(map(tokenise, whole_lines(lines))):
        is_word = [token != END and any(map(str.isalnum, token)) for token in tokens]
        open_to_it = [place for place, token in enumerate(tokens) if is_word[place] and token.lower() not in spared]
        order = fixed_order(len(open_to_it), "word_swap", seed, number)
        chosen = {open_to_it[index] for index in order[: max(1, int(rate * sum(is_word)))]}
        ids += vocabulary.encode(REPLACEMENT if place in chosen else token for place, token in enumerate(tokens))
        words += is_word
        swapped += (place in chosen for place in range(len(tokens)))
    return Swapped(np.array(ids, np.int32), np.array(words), np.array(swapped))
