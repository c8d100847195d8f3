"""Class names that copies of one data set spell differently."""

from collections.abc import Sequence


def standard_spelling(classes: Sequence[str]) -> tuple[str, ...]:
    """The Hub's CIFAR-100 calls a class `cra`, which the published archive calls `crab`."""
    is_from_the_hub = len(classes) == 100 and {"aquarium_fish", "cra"} <= set(classes)
    return tuple("crab" if is_from_the_hub and name == "cra" else name for name in classes)
