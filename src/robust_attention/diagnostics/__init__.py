"""Times implementations side by side, after checking that they agree."""
