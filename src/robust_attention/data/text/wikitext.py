"""Tells WikiText-103 from the texts that pass for it."""

import numpy as np

from robust_attention.data.text.tokens import TokenStream

VOCABULARY_SIZE = 267_735

# By the number of words, which all variants share: WikiText-103's lines, and each variant's count of `<unk>`.
_SPLITS = {
    213_886: (3_760, {1_657: None, 11_718: "WikiText-2", 0: "WikiText's -raw variant"}),
    241_211: (4_358, {2_492: None, 15_218: "WikiText-2", 0: "WikiText's -raw variant"}),
}


def why_not_comparable(stream: TokenStream, vocabulary_size: int) -> str | None:
    """For a scored split that looks like WikiText's. Another corpus is not mistaken for it, and gets None."""
    words = int(np.count_nonzero(stream.ids))
    if words not in _SPLITS:
        return None
    lines, variants = _SPLITS[words]
    if variant := variants.get(stream.written_unknowns, "an altered WikiText"):
        cause = f"This text is {variant}"
    elif len(stream.ids) - words != lines:
        cause = f"This text has {len(stream.ids) - words:,} lines, where WikiText's has {lines:,} with its blank ones"
    elif vocabulary_size != VOCABULARY_SIZE:
        cause = f"The vocabulary has {vocabulary_size:,} words, where WikiText-103's has {VOCABULARY_SIZE:,}"
    else:
        return None
    return f"{cause}, so the score is not comparable with those on WikiText-103 (wikitext-103-v1)."
