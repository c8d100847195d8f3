"""Attention-based PCA (arXiv:2605.18315). The formulas were derived from that paper's summary, not taken from it."""

from robust_attention.analysis.attention_pca.experiment import train_attention_pca
from robust_attention.analysis.attention_pca.problem import Problem

__all__ = ["Problem", "train_attention_pca"]
