"""Models, and their weight files."""

from robust_attention.models.checkpoints import Model, load_model
from robust_attention.models.classifier import ImageClassifier, Preprocessing
from robust_attention.models.language_model import LanguageModel
from robust_attention.models.vit import VisionTransformer

__all__ = ["ImageClassifier", "LanguageModel", "Model", "Preprocessing", "VisionTransformer", "load_model"]
