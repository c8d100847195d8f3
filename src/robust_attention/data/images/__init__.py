"""Labelled images: their layouts on disk, decoding and augmentation."""
