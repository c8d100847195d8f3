"""Adversarial attacks, as functions of a model and a batch."""
