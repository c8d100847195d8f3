"""Models, and their weight files."""

from robust_attention.models.checkpoints import load_model
from robust_attention.models.classifier import ImageClassifier, Preprocessing
from robust_attention.models.decoder import LanguageModel
from robust_attention.models.kinds import Model
from robust_attention.models.segmenter import SegmentationModel, Segmenter
from robust_attention.models.vit import VisionTransformer

__all__ = [
    "ImageClassifier",
    "LanguageModel",
    "Model",
    "Preprocessing",
    "SegmentationModel",
    "Segmenter",
    "VisionTransformer",
    "load_model",
]
