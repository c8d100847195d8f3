"""`tune`: the same number of trials for each variant, and then its best settings on fresh seeds."""
