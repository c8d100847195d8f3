"""The kinds of model that the tasks train."""

from robust_attention.models.classifier import ImageClassifier
from robust_attention.models.decoder import Decoder, LanguageModel
from robust_attention.models.segmenter import SegmentationModel, Segmenter
from robust_attention.models.vit import VisionTransformer

Model = ImageClassifier | LanguageModel | SegmentationModel
Network = VisionTransformer | Decoder | Segmenter
