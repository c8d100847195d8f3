"""Turns a user's module into an image classifier, by what the module shows of its input and its output."""

import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from robust_attention.errors import UserError
from robust_attention.models.base import Model
from robust_attention.models.classifier import ImageClassifier, Preprocessing
from robust_attention.models.timm.pretrained import timm_classes, timm_preprocessing
from robust_attention.options import (
    Count,
    Finite,
    Positive,
    PositiveShare,
    as_list,
    require,
)
from robust_attention.seeding import seeded

log = logging.getLogger(__name__)

Levels = float | Sequence[float] | None

_LIBRARIES = ("timm", "torchvision", "transformers")  # whose models take normalised images


class FromProbabilities(nn.Module):
    """The logarithm of a module's probabilities, which is its logits but for a constant."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images).float().clamp_min(torch.finfo(torch.float32).tiny).log()


class _Sigmoids(TorchFunctionMode):
    """Keeps the output of each sigmoid that runs."""

    def __init__(self) -> None:
        super().__init__()
        self.outputs: list[Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = function(*args, **kwargs or {})
        if getattr(function, "__name__", "") == "sigmoid":
            self.outputs.append(output)
        return output


def as_model(
    module: nn.Module,
    classes: Sequence[str] | None,
    image_size: int | None,
    crop_fraction: float | None,
    mean: Levels,
    std: Levels,
    task_crop: Callable[[], float],
) -> Model:
    """The arguments are those of `evaluate`. `task_crop` gives the task's own `data.crop_fraction`."""
    module = getattr(module, "_orig_mod", module)  # of `torch.compile`
    if any(tensor.is_inference() for tensor in (*module.parameters(), *module.buffers())):
        module = copy.deepcopy(module)  # Tensors that were made under `inference_mode` give no gradients.
    if isinstance(module, Model) and all(one is None for one in (classes, image_size, crop_fraction, mean, std)):
        return module
    if (mean is None) != (std is None):
        raise UserError("mean and std go together; give both, or neither.")
    imagenet = timm_classes(module) if hasattr(module, "pretrained_cfg") else []
    published = timm_preprocessing(module, type(module).__name__) if imagenet else None
    if published is not None:
        classes = imagenet if classes is None else classes
        image_size = published.image_size if image_size is None else image_size
    if classes is None or image_size is None:
        raise UserError("A module does not say what it takes and returns; add classes=[...] and image_size=...")
    names = [] if isinstance(classes, str | int) else [str(one) for one in classes]
    if not names or len(set(names)) < len(names):
        raise UserError("classes must name each logit once; give a list, such as sorted class folders or WordNet ids.")

    view = Preprocessing(require("image_size", image_size, Count), mean=(0.0,) * 3, std=(1.0,) * 3)
    if mean is not None:
        view = replace(view, mean=_channels("mean", mean, Finite), std=_channels("std", std, Positive))
    elif (library := _takes_raw_pixels(ImageClassifier(module, names, view))) and published is None:
        raise UserError(
            f"The module is not seen to normalise images for its {library} network, which usually needs that; "
            "add the mean=[...] and std=[...] that it was trained with, or mean=0 and std=1 if it takes raw pixels."
        )
    elif library and published is not None:
        view = replace(published, image_size=view.image_size)
        log.info("The module gets timm's preprocessing for it, with the mean %s and std %s.", view.mean, view.std)
    if crop_fraction is not None:
        view = replace(view, crop_fraction=require("crop_fraction", crop_fraction, PositiveShare))
    elif published is None:
        view = replace(view, crop_fraction=task_crop())
    else:
        view = replace(published, image_size=view.image_size, mean=view.mean, std=view.std)
    return ImageClassifier(module, names, view)


def _channels(key: str, levels: Any, kind: Any) -> tuple[float, ...]:
    values = as_list(levels.flatten().tolist() if hasattr(levels, "tolist") else levels)
    if len(values) not in (1, 3):
        raise UserError(f"{key} has {len(values)} values; give one, or one for each of R, G and B.")
    return tuple(float(require(key, value, kind)) for value in values) * (3 // len(values))


def _library_of(module: nn.Module) -> str | None:
    """The library from whose models it has a part, unless that part's settings say that it takes raw pixels."""
    for part in module.modules():
        settings = getattr(part, "pretrained_cfg", None)
        if settings and set(settings.get("mean", [1])) == {0} and set(settings["std"]) == {1}:
            return None
        homes = [kind.__module__ for kind in type(part).__mro__]
        if isinstance(part, torch.jit.ScriptModule):
            homes = [part._c._type().qualified_name().removeprefix("__torch__.")]
        if library := next((name for name in _LIBRARIES for home in homes if home.startswith(f"{name}.models")), None):
            return library
    return None


def _takes_raw_pixels(model: ImageClassifier) -> str | None:
    """The library of the module's network, if that is not seen to get normalised images."""
    if (library := _library_of(model.network)) is None:
        return None
    means: list[Tensor] = []
    firsts = (one for one in model.network.modules() if isinstance(one, nn.Conv2d) and one.in_channels == 3)
    hooks = [one.register_forward_pre_hook(lambda _, inputs: means.append(inputs[0].float().mean())) for one in firsts]
    try:
        _output(model)
    finally:
        for hook in hooks:
            hook.remove()
    # The random pixels have a mean of 0.5, also when they are resized. TorchScript shows nothing of its inside.
    return library if not means or abs(means[0].item() - 0.5) < 0.1 else None


def _output(model: ImageClassifier) -> Tensor:
    """On random images, in eval mode. The module's own modes are kept."""
    modes = {module: module.training for module in model.modules()}
    device = next((one.device for one in (*model.network.parameters(), *model.network.buffers())), torch.device("cpu"))
    model.mean, model.std = model.mean.to(device), model.std.to(device)
    try:
        with seeded(0, device), torch.no_grad():
            return model.eval().probe(device)
    finally:
        for module, training in modes.items():
            module.training = training


def with_logits(model: Model) -> Model:
    """The same, unless it is a user's classifier that ends in a softmax."""
    if not isinstance(model, ImageClassifier) or model.backbone is not None:
        return model
    with _Sigmoids() as sigmoids:
        output = _output(model).float()
    if output.min() >= 0 and torch.allclose(output.sum(1), output.new_ones(()), atol=1e-2):  # bfloat16 has 8 bits.
        log.info("The module returns probabilities, so their logarithms are scored as its logits.")
        return ImageClassifier(FromProbabilities(model.network), model.classes, model.preprocessing, model.class_ids)
    if any(one.shape == output.shape and torch.equal(one.float(), output) for one in sigmoids.outputs):
        raise UserError(
            "The module ends in a sigmoid, whose probabilities are not over the classes; return the logits."
        )
    return model
