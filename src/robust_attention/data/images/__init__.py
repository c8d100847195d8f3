"""Labelled images: their layouts on disk, decoding and augmentation."""

PIPELINES = ("fast", "timm", "hybrid", "gpu")
