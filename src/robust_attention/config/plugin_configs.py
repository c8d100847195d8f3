"""Offers plug-ins' tasks and backbones to Hydra, as if each had a file in `conf/`."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import MISSING, fields
from typing import Any

from hydra.core.config_store import ConfigStore

from robust_attention.models.base import BACKBONES
from robust_attention.plugins.loading import load_plugins, plugin_of
from robust_attention.tasks import Task, task_class, task_names
from robust_attention.tasks.base import extended_task

_SHIPPED_MODELS = {"vit": "deit_tiny", "segmenter": "deit_tiny", "decoder": "lm_small", "hf_text": "hf"}


@contextmanager
def offering_plugins(plugins: Any) -> Iterator[None]:
    load_plugins(plugins)
    store = ConfigStore.instance()
    before = deepcopy(store.repo)
    for name in BACKBONES.names():
        if plugin_of(backbone := BACKBONES.get(name)):
            store.store(name, {"backbone": name, **field_defaults(backbone.config_class)}, group="model")
    for name in task_names():
        if plugin_of(task := task_class(name)):
            store.store(name, _task_config(task, store), group="task", package="_global_")
    try:
        yield
    finally:
        store.repo = before


def field_defaults(config_class: type) -> dict[str, Any]:
    """A dataclass's fields as a config, with `???` for each that has no default."""
    defaults = {}
    for field in fields(config_class):
        value = field.default if field.default_factory is MISSING else field.default_factory()
        defaults[field.name] = "???" if value is MISSING else value
    return defaults


def _task_config(task: type[Task], store: ConfigStore) -> dict[str, Any]:
    """It starts from the config of the task that it extends, and replaces each group whose class it has replaced."""
    base, own = extended_task(task), dict(vars(task).get("defaults", {}))
    choices: dict[str, str | None] = {} if base else {"optim": "small"}
    if base is None or task.backbone != base.backbone:
        choices["model"] = _SHIPPED_MODELS.get(task.backbone, task.backbone)
    for group, attribute in (("data", "data_config"), ("augment", "augment_config")):
        config_class = getattr(task, attribute)
        if base is None or config_class is not getattr(base, attribute):
            choices[group] = config_class and f"of_{task.name}"
            if config_class is not None:
                of_any_task = {"workers": "auto", "holdout": 0.0} if group == "data" else {}
                store.store(f"of_{task.name}", of_any_task | field_defaults(config_class), group=group)
    overrides = {f"override /{group}": choice for group, choice in choices.items()}
    for entry in own.pop("defaults", ()):
        overrides |= entry
    defaults = [*([base.name] if base else []), "_self_", *({key: choice} for key, choice in overrides.items())]
    return {"defaults": defaults, **own, "task": task.name}
