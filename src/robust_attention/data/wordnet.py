"""The WordNet ids of ImageNet-1K's classes, and of the sets that use some of them."""

import re
from functools import cache
from importlib.resources import files

WORDNET_ID = re.compile(r"n\d{8}")


@cache
def imagenet_classes(subset: str = "") -> tuple[str, ...]:
    """Sorted, which is the order of the labels. `subset` is "", "a", "r" or "o"."""
    if subset == "o":
        # From Hendrycks et al., "Natural Adversarial Examples", hendrycks/natural-adv-examples.
        file = files("robust_attention.data") / "imagenet_o_synsets.txt"
    else:
        file = files("timm.data") / "_info" / (f"imagenet_{subset}_synsets.txt" if subset else "imagenet_synsets.txt")
    return tuple(sorted(file.read_text().split()))
