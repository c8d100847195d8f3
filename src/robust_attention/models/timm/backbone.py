"""Any timm classifier as a backbone: `model=timm model.name=<name>`."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn

from robust_attention.attention import Site
from robust_attention.errors import UserError, first_line, some_of
from robust_attention.models.base import Backbone, LibraryModelConfig, register_backbone
from robust_attention.models.blocks import Extras
from robust_attention.models.classifier import ImageClassifier
from robust_attention.models.foreign_weights import read_state_dict
from robust_attention.models.timm.attention import require_swappable, site_in, swap_timm_attention
from robust_attention.models.timm.pretrained import (
    download_timm_network,
    imagenet_head,
    timm_classes,
    timm_preprocessing,
)
from robust_attention.options import Count, ShareBelowOne
from robust_attention.runs.weight_source import WeightSource

# Arguments of `timm.create_model` that we set, or that would make loading a checkpoint read other files.
_RESERVED = re.compile(r"pretrained.*|checkpoint_path|cache_dir|num_classes|in_chans|features_only|device|dtype")
_OWN_KEYS = {"img_size": "image_size", "drop_path_rate": "drop_path"}


@dataclass(frozen=True, kw_only=True)
class TimmConfig(LibraryModelConfig):
    """The `model.*` options. Unset ones are timm's own for that model."""

    name: str
    image_size: Count | None = None
    drop_path: ShareBelowOne | None = None
    kwargs: Mapping[str, Any] = field(default_factory=dict)  # for `timm.create_model`

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"[\w.-]+", self.name) or not timm.is_model(self.name):
            close = difflib.get_close_matches(str(self.name).rpartition("/")[2], timm.list_models())
            advice = f"try {', '.join(close)}" if close else "see timm.list_models()"
            raise UserError(f"model.name is {self.name!r}, which timm does not have; {advice}.")
        for key in self.kwargs:
            if key in _OWN_KEYS or _RESERVED.fullmatch(key):
                fix = f"use model.{_OWN_KEYS[key]}" if key in _OWN_KEYS else "leave it out"
                raise UserError(f"model.kwargs.{key} cannot be set; {fix}.")
        if self.image_size is None:
            object.__setattr__(self, "image_size", self._published.input_size[-1])

    @property
    def _published(self) -> Any:
        try:
            return timm.get_pretrained_cfg(self.name) or timm.models.PretrainedCfg()
        except RuntimeError as error:
            raise UserError(
                f"timm does not know {self.name} ({first_line(error)}); see timm.list_pretrained()."
            ) from error

    def create(self, classes: int) -> Any:
        """timm's model, with random weights."""
        options = {**self.kwargs, "drop_path_rate": self.drop_path}  # timm drops an argument that is None.
        if self._published.fixed_input_size:
            options["img_size"] = self.image_size
        try:
            return timm.create_model(self.name, num_classes=classes, **options)
        except (TypeError, ValueError, AssertionError, RuntimeError) as error:
            raise UserError(
                f"timm cannot build {self.name} ({first_line(error)}); check the model.* options."
            ) from error

    @cached_property
    def sites(self) -> list[Site] | UserError:
        """Those of its layers, or why `swap_attention` does not take it."""
        with torch.random.fork_rng(devices=[]):
            host = self.create(2)
        self._require_logits(host)
        try:
            require_swappable(host)
        except UserError as error:
            return UserError(
                f"The attention of {self.name} cannot be changed ({str(error).partition(';')[0]}); "
                "train it as it is, with attention=softmax and no attention.* options, or choose a plain ViT."
            )
        return [site_in(host, layer) for layer in range(len(host.blocks))]

    @torch.no_grad()
    def _require_logits(self, host: nn.Module) -> None:
        size = self.image_size or 0
        try:
            logits = host.eval()(torch.zeros(1, 3, size, size))
        except (RuntimeError, AssertionError, ValueError) as error:
            raise UserError(
                f"{self.name} fails on an image of {size} px ({first_line(error)}); check model.image_size."
            ) from error
        if getattr(logits, "shape", None) != (1, 2):
            raise UserError(f"With these model.kwargs, {self.name} gives no logit for each class; leave some out.")

    def load_pretrained(self, source: WeightSource) -> ImageClassifier:
        """Keeps timm's own network, so that parts which our ViT lacks carry over too."""
        if source.library == "timm":
            host = download_timm_network(source)
            classes = timm_classes(host)
        else:
            host, classes = self._read_file(source.path)
        network = TimmClassifier(self, len(classes), {"name": "softmax"}, host)
        return ImageClassifier(network, classes, timm_preprocessing(host, source)).eval()

    def _read_file(self, file: Path) -> tuple[nn.Module, list[str]]:
        state = read_state_dict(file)
        with torch.random.fork_rng(devices=[]):
            host = self.create(1000)
        if "pos_embed" in state and hasattr(host, "pos_embed"):  # It is resized later, if need be.
            host.pos_embed = nn.Parameter(state["pos_embed"])
        wanted = host.state_dict()
        misfits = [name for name in wanted | state if name not in wanted or not _fits(state, name, wanted[name])]
        if foreign := [name for name in misfits if name not in _head_names(host)]:
            raise UserError(f"{file} does not hold the weights of {self.name} ({some_of(foreign)}); check model.name.")
        host.load_state_dict({name: state[name] for name in state if name not in misfits}, strict=False)
        if misfits and not state.keys() & set(_head_names(host)):
            host.reset_classifier(0)
        return host, [] if misfits else imagenet_head(1000)


def _fits(state: Mapping[str, Tensor], name: str, tensor: Tensor) -> bool:
    return name in state and state[name].shape == tensor.shape


def _head_names(host: Any) -> list[str]:
    heads = host.get_classifier()  # A distilled model has two.
    own = {id(weight) for head in (heads if isinstance(heads, tuple) else [heads]) for weight in head.parameters()}
    return [name for name, weight in host.named_parameters() if id(weight) in own]


@register_backbone("timm")
class TimmClassifier(Backbone):
    """Holds timm's model as `timm`, with the variant swapped in if it is a plain ViT.

    Args:
        host: a timm model to hold as it is, in place of a new one.
    """

    config_class = TimmConfig
    model_class = ImageClassifier
    weights_prefix = "timm."

    def __init__(
        self, shape: TimmConfig, num_classes: int, attention: Mapping[str, Any], host: nn.Module | None = None
    ) -> None:
        super().__init__(shape, num_classes, attention)
        self.timm: Any = shape.create(num_classes) if host is None else host
        if host is None and shape.takes_variants:
            swap_timm_attention(self.timm, self.plan.settings())

    def forward_with_extras(self, images: Tensor) -> tuple[Tensor, Extras]:
        return self.timm(images), Extras({}, None)

    @property
    def label(self) -> str:
        return self.shape.name

    def no_weight_decay(self) -> set[str]:
        names = self.timm.no_weight_decay() if hasattr(self.timm, "no_weight_decay") else ()
        return {f"timm.{name}" for name in names}

    def set_activation_checkpointing(self) -> None:
        try:
            self.timm.set_grad_checkpointing(True)
        except (AttributeError, AssertionError) as error:
            raise UserError(f"timm's {self.shape.name} has no activation_checkpointing; leave it out.") from error

    def head_names(self) -> list[str]:
        return [f"timm.{name}" for name in _head_names(self.timm)]

    @property
    def prefix_positions(self) -> int:
        return 0 if getattr(self.timm, "no_embed_class", False) else getattr(self.timm, "num_prefix_tokens", 0)

    def require_loaded(self, added: list[str]) -> None:
        expected = re.compile(r".*(\[q\]|\.(variant|q_norm)\..*)")
        if missing := [name for name in added if name not in self.head_names() and not expected.fullmatch(name)]:
            raise UserError(
                f"The weights of init_from do not fit {self.shape.name}, which also needs {some_of(missing)}; "
                "give the model.name that they belong to."
            )
