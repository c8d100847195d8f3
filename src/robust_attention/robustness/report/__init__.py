"""Turns run folders into the tables and plots of a paper."""
