"""The Word Swap attack of the Elliptical Attention paper (arXiv:2406.13770), with a seed."""

from collections.abc import Iterable

import numpy as np

from robust_attention.data.subsets import fixed_order
from robust_attention.data.tokens import apply_vocabulary
from robust_attention.vocabulary import END, UNKNOWN, Vocabulary, tokenise

REPLACEMENT = "AAA"


def swap_words(lines: Iterable[str], vocabulary: Vocabulary, rate: float, seed: int) -> tuple[np.ndarray, int, int]:
    """Token ids, the number of words swapped, and the number of words.

    Each line loses max(1, ⌊rate × words⌋) of its words that are no stop words. Punctuation is no word.
    """
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    spared = ENGLISH_STOP_WORDS | {UNKNOWN, REPLACEMENT.lower()}
    swapped = total = 0

    def attack(number: int, line: str) -> list[str]:
        nonlocal swapped, total
        tokens = tokenise(line)
        words = [place for place, token in enumerate(tokens) if token != END and any(map(str.isalnum, token))]
        open_to_it = [place for place in words if tokens[place].lower() not in spared]
        chosen = fixed_order(len(open_to_it), "word_swap", seed, number)[: max(1, int(rate * len(words)))]
        for index in chosen:
            tokens[open_to_it[index]] = REPLACEMENT
        swapped, total = swapped + len(chosen), total + len(words)
        return tokens

    ids, _ = apply_vocabulary((attack(number, line) for number, line in enumerate(lines)), vocabulary)
    return ids, swapped, total
