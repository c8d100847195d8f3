"""Tells WikiText-103 from the texts that pass for it."""

from robust_attention.data.tokens import TokenStream

VOCABULARY_SIZE = 267_735

# The variants' validation and test splits have equal numbers of tokens, and differ in how many are `<unk>`.
_VARIANTS = {
    217_646: {1_657: None, 11_718: "WikiText-2", 0: "WikiText's -raw variant"},
    245_569: {2_492: None, 15_218: "WikiText-2", 0: "WikiText's -raw variant"},
}


def why_not_comparable(stream: TokenStream, vocabulary_size: int) -> str | None:
    """For a scored split that looks like WikiText's. Another corpus is not mistaken for it, and gets None."""
    variants = _VARIANTS.get(len(stream.ids))
    if variants is None:
        return None
    if variant := variants.get(stream.written_unknowns, "an altered WikiText"):
        cause = f"This text is {variant}"
    elif vocabulary_size != VOCABULARY_SIZE:
        cause = f"The vocabulary has {vocabulary_size:,} words, where WikiText-103's has {VOCABULARY_SIZE:,}"
    else:
        return None
    return f"{cause}, so the score is not comparable with those on WikiText-103 (wikitext-103-v1)."
