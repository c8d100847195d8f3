"""Pretrained timm classifiers, with their own classes and preprocessing."""

import difflib

import timm
from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_model_data_config
from torch import nn

from robust_attention.errors import UserError, first_line
from robust_attention.models.classifier import ImageClassifier, Preprocessing

TIMM_PREFIX = "timm/"


def load_timm_model(path: str) -> ImageClassifier:
    name = path.removeprefix(TIMM_PREFIX)
    known = timm.list_pretrained()
    if name not in known and name not in {tagged.partition(".")[0] for tagged in known}:
        close = difflib.get_close_matches(name, known)
        advice = f"try {', '.join(close)}" if close else "see timm.list_pretrained()"
        raise UserError(f"timm has no pretrained model '{name}'; {advice}.")
    try:
        network = timm.create_model(name, pretrained=True)
    except Exception as error:  # The Hub client's errors share no base class.
        raise UserError(
            f"The weights of {path} could not be fetched ({first_line(error)}); check the network, "
            "or fill the Hugging Face cache on a machine that has one."
        ) from error

    config = resolve_model_data_config(network)
    _, height, width = config["input_size"]
    if height != width:
        raise UserError(f"{path} takes {height}×{width} images; choose a model with square input.")
    preprocessing = Preprocessing(
        height,
        config["crop_pct"],
        config["interpolation"],
        config["crop_mode"],
        config["mean"],
        config["std"],
    )
    return ImageClassifier(network, _classes(network, path), preprocessing).eval()


def _classes(network: nn.Module, path: str) -> list[str]:
    subset = infer_imagenet_subset(network)
    if subset is None:
        raise UserError(f"{path} has no ImageNet head; choose weights whose name ends in in1k.")
    return ImageNetInfo(subset).label_names()
