"""Suites, attacks and corruptions, and the loop that scores them. Read `trials.py` first."""
