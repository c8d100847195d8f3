"""Turns a user's module into an image classifier, by what the module shows of its input and its output."""

import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from robust_attention.core.seeding import seeded
from robust_attention.core.validation import as_list, require_integer, require_number
from robust_attention.errors import UserError
from robust_attention.models.base import Model
from robust_attention.models.classifier import ImageClassifier, Preprocessing
from robust_attention.models.pretrained import timm_classes, timm_preprocessing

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

    view = Preprocessing(require_integer("image_size", image_size), mean=(0.0,) * 3, std=(1.0,) * 3)
    if mean is not None:
        view = replace(view, mean=_channels("mean", mean, "(-inf, inf)"), std=_channels("std", std, "(0, inf)"))
    elif (library := _takes_raw_pixels(ImageClassifier(module, names, view))) and published is None:
        raise UserError(
            f"The module hands pixels in [0, 1] to a model of {library}, which usually needs them normalised; "
            "add the mean=[...] and std=[...] that it was trained with, or mean=0 and std=1 if it had none."
        )
    elif library and published is not None:
        view = replace(published, image_size=view.image_size)
        log.info("The module gets timm's preprocessing for it, with the mean %s and std %s.", view.mean, view.std)
    if crop_fraction is not None:
        view = replace(view, crop_fraction=require_number("crop_fraction", crop_fraction, "(0, 1]"))
    elif published is None:
        view = replace(view, crop_fraction=task_crop())
    else:
        view = replace(published, image_size=view.image_size, mean=view.mean, std=view.std)
    return ImageClassifier(module, names, view)


def _channels(key: str, levels: Any, interval: str) -> tuple[float, ...]:
    values = as_list(levels.flatten().tolist() if hasattr(levels, "tolist") else levels)
    if len(values) not in (1, 3):
        raise UserError(f"{key} has {len(values)} values; give one, or one for each of R, G and B.")
    return tuple(float(require_number(key, value, interval)) for value in values) * (3 // len(values))


def _takes_raw_pixels(model: ImageClassifier) -> str | None:
    """The library whose model is given the image unnormalised, if the module has such a one."""
    seen: list[tuple[str, bool]] = []

    def watch(library: str) -> Callable[..., None]:
        return lambda _, inputs: seen.append((library, bool(inputs[0].min() >= 0 and inputs[0].max() <= 1)))

    hooks = []
    for part in model.network.modules():
        library = type(part).__module__.partition(".")[0]
        settings = getattr(part, "pretrained_cfg", None)
        is_whole = settings is not None or type(part).__module__.startswith(
            ("torchvision.models", "transformers.models")
        )
        if is_whole and not (settings and set(settings.get("mean", [1])) == {0} and set(settings["std"]) == {1}):
            first = next((one for one in part.modules() if isinstance(one, nn.Conv2d)), None)
            if first is not None and first.in_channels == 3:
                hooks.append(first.register_forward_pre_hook(watch(library if library in _LIBRARIES else "timm")))
    try:
        _output(model)
    finally:
        for hook in hooks:
            hook.remove()
    return next((library for library, is_raw in seen if is_raw), None)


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
    if output.min() >= 0 and torch.allclose(output.sum(1), output.new_ones(()), atol=1e-3):
        log.info("The module returns probabilities, so their logarithms are scored as its logits.")
        return ImageClassifier(FromProbabilities(model.network), model.classes, model.preprocessing, model.class_ids)
    if any(one.shape == output.shape and torch.equal(one.float(), output) for one in sigmoids.outputs):
        raise UserError(
            "The module ends in a sigmoid, whose probabilities are not over the classes; return the logits."
        )
    return model
