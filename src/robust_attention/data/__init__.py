"""Readers, subsets, samplers and augmentation. Nothing here knows of models."""
