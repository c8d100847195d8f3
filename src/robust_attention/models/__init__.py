"""Models, and their weight files."""

from robust_attention.models.checkpoints import load_model
from robust_attention.models.classifier import ImageClassifier, Preprocessing
from robust_attention.models.vit import VisionTransformer

__all__ = ["ImageClassifier", "Preprocessing", "VisionTransformer", "load_model"]
