"""Pretrained timm models, with their own classes and preprocessing."""

import difflib
import logging
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_model_data_config
from timm.models.vision_transformer import VisionTransformer as TimmViT
from torch import nn

from robust_attention.errors import UserError, first_line, some_of
from robust_attention.models.classifier import ImageClassifier, Preprocessing
from robust_attention.models.foreign_weights import read_state_dict, vit_shape
from robust_attention.models.transfer import misfits_of
from robust_attention.models.vit import VisionTransformer, ViTConfig
from robust_attention.runs.weight_source import TIMM_WEIGHTS_FILES, WeightSource

log = logging.getLogger(__name__)

_USUAL_HEAD_WIDTH = 64


def load_timm_model(source: WeightSource) -> ImageClassifier:
    network = download_timm_network(source)
    if not (classes := timm_classes(network)):
        raise UserError(f"{source} has no ImageNet head; choose weights whose name ends in in1k.")
    return ImageClassifier(network, classes, timm_preprocessing(network, source)).eval()


def load_pretrained_vit(source: WeightSource, heads: int) -> ImageClassifier:
    """A timm model or a file of weights as one of our ViTs. A file is taken to have `heads` heads."""
    if source.library == "timm":
        return load_timm_vit(source)
    if source.library == "hf":
        raise UserError(f"{source} has an architecture of its own; fine-tune it as a classifier, with model=hf.")
    model = load_vit_file(source.path, heads)
    log.info("%s has no config, so it is taken to have DeiT's normalisation and %d heads.", source, heads)
    width = model.network.shape.width
    if width % _USUAL_HEAD_WIDTH == 0 and width != heads * _USUAL_HEAD_WIDTH:
        usual = width // _USUAL_HEAD_WIDTH
        log.warning("A DeiT of width %d has model.heads=%d, and this run has %d.", width, usual, heads)
    return model


def load_timm_vit(source: WeightSource) -> ImageClassifier:
    """A plain timm ViT as one of ours. Without an ImageNet head, it has no classes."""
    network = download_timm_network(source).eval()
    view, classes = timm_preprocessing(network, source), timm_classes(network)
    advice = "start from a plain one, such as timm/deit_tiny_patch16_224, or add model=timm model.name=<its name>"
    if not isinstance(network, TimmViT):
        raise UserError(f"{source} is no vision transformer; {advice}.")
    first: Any = network.blocks[0]
    shape = ViTConfig(
        image_size=view.image_size,
        patch_size=network.patch_embed.patch_size[0],
        width=network.embed_dim,
        depth=len(network.blocks),
        heads=first.attn.num_heads,
        mlp_ratio=first.mlp.fc1.out_features / network.embed_dim,
    )
    state = {name: value for name, value in network.state_dict().items() if classes or not name.startswith("head.")}
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        own = VisionTransformer(shape, len(classes), {"name": "softmax"}).eval()
        if misfits := misfits_of(own, state):
            raise UserError(f"{source} has parts that our ViT lacks or has otherwise ({some_of(misfits)}); {advice}.")
        own.load_state_dict(state)
        # Equal names and shapes do not rule out another activation or norm.
        images = torch.randn(1, 3, view.image_size, view.image_size)
        expected = network.forward_features(images)
        if (own.norm(own.encode(images)[0]) - expected).norm() > 1e-3 * expected.norm():
            raise UserError(f"{source} computes other features than our ViT does with its weights; {advice}.")
    return ImageClassifier(own, classes, view).eval()


def load_vit_file(file: Path, heads: int) -> ImageClassifier:
    """A file of DeiT's or timm's weights as one of ours. It has no config, so the preprocessing is DeiT's."""
    state = read_state_dict(file)
    shape, classes = vit_shape(state, heads, file), imagenet_head(len(state.get("head.weight", ())))
    state = {name: value for name, value in state.items() if classes or not name.startswith("head.")}
    with torch.random.fork_rng(devices=[]):
        network = VisionTransformer(shape, len(classes), {"name": "softmax"})
    if misfits := misfits_of(network, state):
        raise UserError(
            f"{file} has parts that our ViT lacks or has otherwise ({some_of(misfits)}); give a plain DeiT without "
            "distillation. For the RPC authors' checkpoints, see `robust-attention import`."
        )
    network.load_state_dict(state)
    return ImageClassifier(network, classes, Preprocessing(shape.image_size)).eval()


def imagenet_head(rows: int) -> list[str]:
    """A file of weights names no classes, so a head of 1,000 is taken for ImageNet's, and any other for unknown."""
    classes = ImageNetInfo().label_names()
    return classes if rows == len(classes) else []


def _read_timm_folder(folder: Path) -> nn.Module:
    file = next(filter(Path.is_file, (folder / name for name in TIMM_WEIGHTS_FILES)), None)
    if file is None:
        raise UserError(f"{folder} has no {' or '.join(TIMM_WEIGHTS_FILES)}; download it into that folder.")
    try:
        with torch.random.fork_rng(devices=[]):
            network = timm.create_model(f"local-dir:{folder}", pretrained=False)
    except (RuntimeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"timm cannot build the model in {folder} ({first_line(error)}); upgrade timm.") from error
    state = read_state_dict(file)
    if misfits := misfits_of(network, state):
        raise UserError(f"{file} does not fit the config.json beside it ({some_of(misfits)}); fetch both again.")
    network.load_state_dict(state)
    return network


def download_timm_network(source: WeightSource) -> nn.Module:
    if source.folder is not None:
        return _read_timm_folder(source.folder)
    name = source.location
    known = timm.list_pretrained()
    if name not in known and name not in {tagged.partition(".")[0] for tagged in known}:
        close = difflib.get_close_matches(name, known)
        advice = f"try {', '.join(close)}" if close else "see timm.list_pretrained()"
        raise UserError(f"timm has no pretrained model '{name}'; {advice}.")
    try:
        return timm.create_model(name, pretrained=True)
    except Exception as error:  # The Hub client's errors share no base class.
        raise UserError(
            f"The weights of {source} could not be fetched ({first_line(error)}); check the network, "
            "fill the Hugging Face cache on a machine that has one, or download the model's folder and give that."
        ) from error


def timm_preprocessing(network: nn.Module, source: object) -> Preprocessing:
    config = resolve_model_data_config(network)
    _, height, width = config["input_size"]
    if height != width:
        raise UserError(f"{source} takes {height}×{width} images; choose a model with square input.")
    return Preprocessing(height, *(config[key] for key in ("crop_pct", "interpolation", "crop_mode", "mean", "std")))


def timm_classes(network: nn.Module) -> list[str]:
    subset = infer_imagenet_subset(network)
    return [] if subset is None else ImageNetInfo(subset).label_names()
