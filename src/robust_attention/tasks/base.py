"""What a task has, and tasks by name."""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np

from robust_attention.data.hub import HUB_PREFIX
from robust_attention.data.listing import files_stamp
from robust_attention.errors import UserError
from robust_attention.files import visible_files
from robust_attention.hashing import derive_seed
from robust_attention.models import Backbone, Model
from robust_attention.models.base import BACKBONES
from robust_attention.models.parents import Parent
from robust_attention.options import ShareBelowOne, from_options, require
from robust_attention.plugins.loading import helpers_of, plugin_of, source_files, wrap_plugin_errors
from robust_attention.plugins.registry import Registry
from robust_attention.robustness.subject import DataSubject
from robust_attention.robustness.suites.base import inherit_suites
from robust_attention.runs.folder import default_root
from robust_attention.runs.identity import data_digest
from robust_attention.runs.settings import canonical
from robust_attention.runs.weight_source import absolute
from robust_attention.seeding import seed_all
from robust_attention.tasks.run_settings import run_settings
from robust_attention.training.config import TaskConfig
from robust_attention.training.datamodule import TaskDataModule
from robust_attention.training.instantiate import UserCallbacks
from robust_attention.training.module import TaskModule
from robust_attention.training.trainer import TrainerConfig

T = TypeVar("T", bound=type["Task"])


class Task:
    """Joins a backbone, a DataModule and a LightningModule. Making one checks every option, and reads no data.

    A new kind of task sets `backbone`, `data_config` and `module_class`, and defines `datamodule`. A new data set
    derives from the task that it resembles, and so inherits its config and its suites.
    """

    name: ClassVar[str]  # which `register_task` sets
    defaults: ClassVar[Mapping[str, Any]] = {}  # a plug-in's config: what a file in `conf/task/` would hold
    backbone: ClassVar[str]  # unless `model.backbone` names another
    data_config: ClassVar[type]  # a dataclass, whose fields are the `data.*` options
    module_class: ClassVar[type[TaskModule]]
    augment_config: ClassVar[type | None] = None  # likewise, for `augment.*`
    loader_options: ClassVar[Collection[str]] = ("workers",)  # of `data.*`, and not in `data_config`
    eval_options: ClassVar[Collection[str] | None] = None  # those of `data.*` that `eval` may change; None for all
    # What these `data.*` options were when unset, in the runs that store no other value. Such a run keeps that.
    earlier_defaults: ClassVar[Mapping[str, Any]] = {}
    trains_adversarially: ClassVar[bool] = False  # whether its modules follow `adversarial.*`

    def __init__(self, config: TaskConfig) -> None:
        self.config = config
        model = dict(config.model)
        self.backbone_class = self._choose_backbone(model.pop("backbone", self.backbone))
        self.shape: Any = from_options(self.backbone_class.config_class, "model", model)
        data = {key: value for key, value in config.data.items() if key not in self.loader_options}
        self._holdout = 0.0  # for a plug-in's task whose `data_config` has none
        if "holdout" not in (field.name for field in fields(self.data_config)):
            self._holdout = require("data.holdout", data.pop("holdout", 0), ShareBelowOne)
        self.data: Any = from_options(self.data_config, "data", data)
        self.augmentation: Any = None
        if self.augment_config is not None:
            self.augmentation = from_options(self.augment_config, "augment", config.augment)
        elif config.augment is not None:
            raise UserError(f"The data of {self.name} is not augmented; leave augment out.")
        if config.adversarial is not None and not self.trains_adversarially:
            raise UserError(f"adversarial.eps is for image classifiers, and the task is {self.name}; leave it out.")
        self.optimiser = config.optim.resolved()
        self.shape.variants(config.attention)

    def _choose_backbone(self, name: object) -> type[Backbone]:
        chosen = BACKBONES.get(name)
        if chosen.model_class is not BACKBONES.get(self.backbone).model_class:
            raise UserError(
                f"The backbone {name} does not fit the task {self.name}; leave model out, or choose another."
            )
        return chosen

    def datamodule(self, trainer: TrainerConfig, parent: Parent | None) -> TaskDataModule:
        """Reads or lists the data. `parent` is the model that `init_from` names."""
        raise NotImplementedError

    def model(self, network: Backbone, data: Any) -> Model:
        """Wraps the backbone with what it needs of the DataModule, such as the classes' names."""
        return network.model_class(network)

    @classmethod
    def subject(cls, model: Any, trained: Mapping[str, Any], changes: Mapping[str, Any]) -> Any:
        """What the task's suites score.

        Args:
            trained: the `data.*` of the model's run, with the `digests` of its training samples and, if validation
                chose the weights, `chosen_on`. Empty for a model that was not trained here.
            changes: the `data.*` that the user gave to `eval`.
        """
        return DataSubject(model, cls.data_config(**cls.data_options(trained, changes)))

    @classmethod
    def validation_hashes(cls, subject: Any) -> np.ndarray | None:
        """A hash of each validation sample, by which the split that chose `best.ckpt` is known, or None."""
        return None

    @classmethod
    def data_options(cls, trained: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
        """The run's own data, unless the user names other data or it has moved to `$DATA_ROOT`."""
        known = [field.name for field in fields(cls.data_config)]
        for key in changes:
            if key not in (cls.eval_options or known):
                raise UserError(f"In eval, the task {cls.name} has no data.{key}; leave it out.")
        usual = trained or cls.defaults.get("data", {})
        options = {key: usual[key] for key in known if key in usual} | dict(changes)
        if "holdout" in known and "val_split" in changes and "holdout" not in changes:
            options["holdout"] = 0
        if changes.get("holdout", 0) not in (0, trained.get("holdout", 0)):
            raise UserError(
                f"The model was not trained with data.holdout={changes['holdout']}, so it has seen those samples; "
                "leave data.holdout out, or give 0 for the validation split."
            )
        if "root" not in known:
            return options
        root = options.get("root")
        gone = root is None or not (HUB_PREFIX.match(str(root)) or Path(str(root)).exists())
        if "root" not in changes and options.get("source") != "digits" and gone:
            root = default_root(cls.name) or root
        return options | {"root": absolute(root)}

    def build(self, trainer: TrainerConfig, parent: Parent | None, callbacks: UserCallbacks) -> TaskModule:
        """The LightningModule, with its first weights, its DataModule and the run's settings."""
        attention = self.config.attention
        if parent is not None:
            attention = parent.keeping_queries(self.shape.plan(attention), attention)
        with wrap_plugin_errors(type(self)):
            data = self.datamodule(trainer, parent)
            if self._holdout:
                data.hold_out(self._holdout)
            seed_all(derive_seed("weights", trainer.seed))
            model = self.model(self.backbone_class(self.shape, data.outputs, attention), data)
            module = self.module_class(model, data, self.optimiser, self.config.ema, parent)
            module.settings = run_settings(self, module, parent, callbacks)
        module.plugin_helpers |= helpers_of(type(self)) | callbacks.helpers()
        data.files_stamp = partial(self._files_stamp, [module.settings, module.plugin_helpers])
        variants = (choice.variant for choice in module.network.plan.choices)
        module.plugin_files = source_files([*variants, self.backbone_class, type(self), *callbacks.own_classes()])
        return module

    def _files_stamp(self, code: Any) -> Any:
        """Covers every file below `data.root`. None for a task that has none, whose data may come from anywhere."""
        root = Path(str(getattr(self.data, "root", None))).expanduser()
        if not root.is_dir():
            return None
        files = sorted(os.fsencode(file.relative_to(root)) for file in visible_files(root))
        return [canonical(code), files_stamp(root, np.array(files, dtype=bytes), np.arange(len(files)))]


def require_same_training_data(
    trained: Mapping[str, Any], fingerprint: str, hashes: Callable[[], np.ndarray] | None = None
) -> None:
    """For scoring a run's holdout. The last two describe its training samples, as they would be chosen now."""
    digests = trained.get("digests")
    if fingerprint != trained.get("fingerprint") or (
        digests and hashes is not None and data_digest(hashes()) not in digests
    ):
        raise UserError(
            "The training data has changed, so the holdout would take samples that the model has seen; "
            "restore it, or give data.holdout=0 for the validation split."
        )


TASKS = Registry[Task]("task", "register_task", "task")


def register_task(name: str) -> Callable[[T], T]:
    """A class decorator that makes `task=<name>` work."""
    TASKS.require_name(name)

    def add(task: T) -> T:
        if not (isinstance(task, type) and issubclass(task, Task)):
            raise UserError(
                f"'{name}' is not a task; derive it from Task or ImageClassification in robust_attention.tasks."
            )
        for part in ("backbone", "data_config", "module_class"):
            if not hasattr(task, part):
                raise UserError(f"The task '{name}' has no {part}; set it in the class.")
        if not is_dataclass(task.data_config):
            raise UserError(f"The data_config of '{name}' is no dataclass; put @dataclass above it.")
        if task.datamodule is Task.datamodule:
            raise UserError(f"The task '{name}' has no data; give it a method datamodule(self, trainer, parent).")
        TASKS.add(name, task)
        base = extended_task(task)
        if plugin_of(task) is not None and base is not None and base.name != name:  # A built-in suite lists its tasks.
            inherit_suites(name, base.name)
        task.name = name
        return task

    return add


def extended_task(task: type[Task]) -> type[Task] | None:
    """The registered task that it derives from."""
    return next((base for base in task.__mro__[1:] if issubclass(base, Task) and "name" in vars(base)), None)


def task_names() -> list[str]:
    return TASKS.names()


def task_class(name: object) -> type[Task]:
    return TASKS.get(name)
