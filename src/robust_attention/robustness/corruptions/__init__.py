"""The common corruptions of Hendrycks and Dietterich (arXiv:1903.12261), by a library or in PyTorch."""
