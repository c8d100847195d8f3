"""Is attention kernel PCA? Diagnostics with their controls, and attention that provably does PCA."""
