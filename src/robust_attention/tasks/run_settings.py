"""A run's settings: all that affects its weights, the seed aside. Their hash names its folder.

This is a stored format, for an old command has to find its folder. `canonical` drops what is None, so a new setting
must be None, or left out, wherever it has the value that older runs had.
"""

from dataclasses import asdict
from typing import Any

from robust_attention.models.parents import Parent
from robust_attention.plugins.loading import plugin_of
from robust_attention.training.instantiate import UserCallbacks
from robust_attention.training.module import TaskModule


def run_settings(task: Any, module: TaskModule, parent: Parent | None, callbacks: UserCallbacks) -> dict[str, Any]:
    """`task` is the `Task` that has built the module."""
    network, data, ema = module.network, module.data, task.config.ema
    settings = {
        "attention": network.plan.hashed_settings(),
        "plugin_source": network.plan.plugin_source(),
        "others_source": network.plan.others and network.plan.others.plugin_source(),
        "model": network.shape.settings(),
        "optim": module.optimizer_config.settings(),
        "ema": {"decay": ema.decay} if ema.enabled else None,
        "init_from": parent and parent.settings,
        **module.config.settings(data.steps_per_epoch),  # `batch_size` and `trainer`
        "task": task.name,
        **data.settings(),  # `data`, and whatever else the task has, such as `adversarial`
    }
    if task.augmentation is not None:
        settings["augment"] = asdict(task.augmentation)
    if task.backbone_class.architecture != task.backbone:
        settings["backbone"] = task.backbone_class.architecture
    for key, definition in (("task_source", type(task)), ("backbone_source", task.backbone_class)):
        if plugin := plugin_of(definition):
            settings[key] = plugin["source"]
    if plugin_of(task.data_config):  # Any of a user's options may change the samples.
        options = {key: value for key, value in asdict(task.data).items() if key != "root"}
        settings["data"] = options | settings.get("data", {})
    if data.held_out:
        settings["data"] = settings.get("data", {}) | {"holdout": data.held_out}
    return settings | {"callbacks": callbacks.settings()}
