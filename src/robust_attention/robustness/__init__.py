"""Suites, attacks, the records of their scores, and reports over many runs."""
