"""Composes jobs' configs with Hydra."""
