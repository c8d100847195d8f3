"""A run's folder: its identity, its state, its records, and the migrations of stored files."""
