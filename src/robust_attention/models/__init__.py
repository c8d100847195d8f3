"""Models, and their weight files. A backbone is one file here that calls `register_backbone`."""

from robust_attention.models.base import Backbone, BackboneConfig, Model, register_backbone
from robust_attention.models.classifier import ImageClassifier, Preprocessing
from robust_attention.models.decoder import LanguageModel
from robust_attention.models.hf.text_models import SubwordLanguageModel, TextClassifier
from robust_attention.models.loading import load_model
from robust_attention.models.segmenter import SegmentationModel, Segmenter
from robust_attention.models.timm.backbone import TimmClassifier
from robust_attention.models.vit import VisionTransformer

__all__ = [
    "Backbone",
    "BackboneConfig",
    "ImageClassifier",
    "LanguageModel",
    "Model",
    "Preprocessing",
    "SegmentationModel",
    "Segmenter",
    "SubwordLanguageModel",
    "TextClassifier",
    "TimmClassifier",
    "VisionTransformer",
    "load_model",
    "register_backbone",
]
