"""Registries, and the user's files that add to them."""
