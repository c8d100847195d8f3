"""The kinds of model that the tasks train."""

from robust_attention.models.classifier import ImageClassifier
from robust_attention.models.decoder import Decoder
from robust_attention.models.language_model import LanguageModel
from robust_attention.models.segmentation_model import SegmentationModel
from robust_attention.models.segmenter import Segmenter
from robust_attention.models.vit import VisionTransformer

Model = ImageClassifier | LanguageModel | SegmentationModel
Network = VisionTransformer | Decoder | Segmenter
