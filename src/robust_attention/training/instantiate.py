"""Callbacks and loggers that a config names by `_target_`."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, callbacks
from lightning.pytorch.loggers import Logger

from robust_attention.errors import UserError, first_line
from robust_attention.plugins.loading import helpers_of, importable_name, plugin_of

# They cannot change the weights, so they stay out of a run's hash.
_OBSERVERS = (
    callbacks.DeviceStatsMonitor,
    callbacks.LearningRateMonitor,
    callbacks.ModelCheckpoint,
    callbacks.ModelSummary,
    callbacks.ProgressBar,
    callbacks.ThroughputMonitor,
)
# Each would be overruled by the run, or would break its resuming.
_REPLACED = {
    callbacks.BatchSizeFinder: "use max_device_batch",
    callbacks.GradientAccumulationScheduler: "use batch_size, which stays the same for a whole run",
    callbacks.LearningRateFinder: "sweep optim.lr",
    callbacks.StochasticWeightAveraging: "use ema.enabled=true",
    callbacks.WeightAveraging: "use ema.enabled=true",
    callbacks.Timer: "use trainer.max_time",
}


class UserCallbacks:
    """The callbacks of `callbacks.*`. An entry that is null is left out."""

    def __init__(self, configs: Mapping[str, Any]) -> None:
        self._configs = {name: config for name, config in configs.items() if config is not None}
        self.by_name: dict[str, Callback] = {}
        for name, config in self._configs.items():
            callback = self.by_name[name] = _instantiate(f"callbacks.{name}", config, Callback)
            for kind, fix in _REPLACED.items():
                if isinstance(callback, kind):
                    raise UserError(f"callbacks.{name} is a {kind.__name__}, whose work the run does itself; {fix}.")

    def affecting_weights(self) -> dict[str, Callback]:
        """All but Lightning's monitors and the like, and those whose class sets `affects_weights = False`."""
        return {
            name: callback
            for name, callback in self.by_name.items()
            if getattr(callback, "affects_weights", not isinstance(callback, _OBSERVERS))
        }

    def settings(self) -> dict[str, Any] | None:
        """For the run's hash: the options of those that affect the weights, and the code of a user's own."""
        settings = {}
        for name, callback in self.affecting_weights().items():
            is_lightnings = type(callback).__module__.startswith("lightning.")
            plugin = None if is_lightnings else plugin_of(type(callback))
            settings[name] = {**self._configs[name], "source": plugin and plugin["source"]}
        return settings or None

    def own_classes(self) -> list[type]:
        """Those of the user's that affect the weights."""
        classes = (type(callback) for callback in self.affecting_weights().values())
        return [one for one in classes if not one.__module__.startswith("lightning.")]

    def helpers(self) -> dict[str, str]:
        found = (helpers_of(type(callback)) for callback in self.affecting_weights().values())
        return {name: code for helpers in found for name, code in helpers.items()}


def check_logger(key: str, config: Mapping[str, Any]) -> None:
    """Finds its class without building it, since building a logger may open a connection."""
    _locate(key, config)


def build_logger(key: str, config: Mapping[str, Any], folder: Path) -> Logger:
    """A logger that takes a `save_dir` gets the run's folder, unless its config gives one."""
    if "save_dir" not in config and "save_dir" in inspect.signature(_locate(key, config)).parameters:
        config = {**config, "save_dir": str(folder)}
    return _instantiate(key, config, Logger)


def _locate(key: str, config: object) -> Any:
    from hydra.utils import get_object

    if not isinstance(config, Mapping) or not isinstance(config.get("_target_"), str):
        raise UserError(f"{key} has no _target_; add +{key}._target_=<module>.<class>.")
    try:
        return get_object(importable_name(config["_target_"]))
    except (ImportError, ValueError) as error:
        raise UserError(
            f"{key}._target_={config['_target_']} cannot be imported ({first_line(error.__cause__ or error)}); "
            "check the name. For a class in a file of your own, add plugins=<file>.py and write <file>.<class>."
        ) from error


def _instantiate(key: str, config: Any, kind: type) -> Any:
    from hydra.errors import InstantiationException
    from hydra.utils import instantiate

    _locate(key, config)
    try:
        built = instantiate({**config, "_target_": importable_name(config["_target_"])}, _convert_="all")
    except InstantiationException as error:
        raise UserError(
            f"{key} cannot be built ({first_line(error.__cause__ or error)}); check its options."
        ) from error
    if not isinstance(built, kind):
        raise UserError(f"{key} is no {kind.__name__} of lightning.pytorch; derive it from that class.")
    return built
