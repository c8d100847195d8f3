"""What each kind of task makes of a config: its recipe, and the data that its checkpoints are scored on."""

from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from robust_attention.core.runs import absolute, default_root
from robust_attention.core.validation import from_options, require_choice
from robust_attention.data.corpus import Corpus
from robust_attention.data.hub import HUB_PREFIX, split_name
from robust_attention.data.images.splits import ImageData
from robust_attention.data.images.transforms import Augmentation
from robust_attention.data.segmentation.ade20k import SegmentationData
from robust_attention.data.segmentation.transforms import SegmentationAugmentation
from robust_attention.errors import UserError
from robust_attention.models.decoder import DecoderConfig
from robust_attention.models.segmenter import SegmenterConfig
from robust_attention.models.vit import ViTConfig
from robust_attention.robustness.subject import SceneSubject, Subject, TextSubject
from robust_attention.tasks.classification import Classification, ClassificationRecipe
from robust_attention.tasks.language import LanguageModelling, LanguageRecipe
from robust_attention.tasks.segmentation import Segmentation, SegmentationRecipe
from robust_attention.training.module import TaskModule
from robust_attention.training.optimiser import EmaOptions, OptimiserOptions, SgdOptions

Config = dict[str, Any]


class Task(NamedTuple):
    recipe: Callable[[Config], Any]
    module: Callable[..., TaskModule]  # from a recipe, a launch and perhaps a parent
    # From the task's name, a model, its training run's `data.*` and the user's changes to those.
    subject: Callable[[str, Any, Config, Config], Any]
    architecture: str


def task_named(name: object) -> Task:
    return _TASKS[require_choice("task", name, _TASKS)]


def _shared(config: Config) -> Config:
    return {
        "task": config["task"],
        "attention": config["attention"],
        "optimiser": from_options(
            SgdOptions if "name" in config["optim"] else OptimiserOptions, "optim", config["optim"]
        ),
        "ema": from_options(EmaOptions, "ema", config["ema"]),
    }


def _without(options: Config, *keys: str) -> Config:
    return {key: value for key, value in options.items() if key not in keys}


def _classification_recipe(config: Config) -> ClassificationRecipe:
    selection = _without(config["data"], "workers", "crop_fraction", "pipeline", "replace_broken")
    return ClassificationRecipe(
        shape=from_options(ViTConfig, "model", config["model"]),
        data=from_options(ImageData, "data", selection),
        replace_broken=config["data"].get("replace_broken", False),
        pipeline=config["data"].get("pipeline", "timm"),
        crop_fraction=config["data"]["crop_fraction"],
        augmentation=from_options(Augmentation, "augment", config.get("augment")),
        **_shared(config),
    )


def _language_recipe(config: Config) -> LanguageRecipe:
    if "augment" in config:
        raise UserError("Text is not augmented; leave augment out.")
    return LanguageRecipe(
        shape=from_options(DecoderConfig, "model", config["model"]),
        data=from_options(Corpus, "data", _without(config["data"], "workers")),
        **_shared(config),
    )


def _segmentation_recipe(config: Config) -> SegmentationRecipe:
    return SegmentationRecipe(
        shape=from_options(SegmenterConfig, "model", config["model"]),
        data=from_options(SegmentationData, "data", _without(config["data"], "workers")),
        augmentation=from_options(SegmentationAugmentation, "augment", config.get("augment")),
        **_shared(config),
    )


def _data_options(kind: Any, task: str, trained: Config, changes: Config) -> Config:
    """The run's own data, unless the user names other data or it has moved to `$DATA_ROOT`."""
    known = [field.name for field in fields(kind)]
    for key in changes.keys() - set(known):
        raise UserError(f"The task {task} has no data.{key}; leave it out.")
    options = {key: trained[key] for key in known if key in trained} | changes
    root = options.get("root")
    gone = root is None or not (HUB_PREFIX.match(str(root)) or Path(str(root)).exists())
    if "root" not in changes and options.get("source") != "digits" and gone:
        root = default_root(task) or root
    return options | {"root": absolute(root)}


def _image_subject(task: str, model: Any, trained: Config, changes: Config) -> Subject:
    options, holdout = _data_options(ImageData, task, trained, changes), trained.get("holdout", 0)
    if "val_split" in changes and "holdout" not in changes:
        options["holdout"] = 0
    data = ImageData(**options)
    if data.holdout not in (0, holdout):
        raise UserError(
            f"The model was not trained with data.holdout={data.holdout}, so it has seen those images; "
            "leave data.holdout out, or give 0 for the validation split."
        )
    if data.holdout:
        train, _ = replace(data, classes=model.classes).for_training()
        if train.fingerprint() != trained["fingerprint"]:
            raise UserError(
                "The training images have changed, so the holdout would take some that the model has seen; "
                "restore them, or give data.holdout=0 for the validation split."
            )
    same_split = data.holdout == holdout and split_name(data.val_split) == split_name(trained.get("val_split"))
    return Subject(model, data, same_split)


def _text_subject(task: str, model: Any, trained: Config, changes: Config) -> TextSubject:
    return TextSubject(
        model, Corpus(**_data_options(Corpus, task, trained, changes)), trained["val_split"], trained["fingerprint"]
    )


def _scene_subject(task: str, model: Any, trained: Config, changes: Config) -> SceneSubject:
    data = SegmentationData(**_data_options(SegmentationData, task, trained, changes))
    same_split = split_name(data.val_split) == split_name(trained.get("val_split"))
    same_place = data.root == _data_options(SegmentationData, task, trained, {})["root"]
    return SceneSubject(
        model, data, same_split, trained.get("fingerprint"), same_place and data.validates_on_training_split
    )


_IMAGES = Task(_classification_recipe, Classification, _image_subject, "vit")
_TASKS = {
    "digits": _IMAGES,
    "imagenet": _IMAGES,
    "wikitext103": Task(_language_recipe, LanguageModelling, _text_subject, "lm"),
    "ade20k": Task(_segmentation_recipe, Segmentation, _scene_subject, "segmenter"),
}
