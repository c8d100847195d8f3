"""Checks a fused kernel against its reference, on the GPU that will run it."""
