"""Puts Hydra's errors into one line with the fix."""

import difflib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import hydra
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from robust_attention.config.files import own_hydra
from robust_attention.errors import UserError, first_line
from robust_attention.runs.settings import flatten
from robust_attention.version import CONF

_EXTRAS = {"hydra/sweeper/optuna": "optuna", "hydra/launcher/joblib": "joblib"}


@contextmanager
def explaining_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(_explain(error, name)) from error


def _explain(error: Exception, name: str) -> str:
    if isinstance(error, MissingMandatoryValue):
        return f"{error.full_key} is not set; add {error.full_key}=..., or see --help."
    if isinstance(error, OverrideParseException):
        return f"'{error.override}' cannot be read; write key=value, and a list as key=[a,b]."
    if isinstance(error, MissingConfigException) and (extra := _EXTRAS.get(str(error.missing_cfg_file))):
        return f"Hydra's {extra} plug-in is not installed; pip install 'robust-attention[{extra}]'."
    if isinstance(error, MissingConfigException) and error.options:
        group, _, choice = str(error.missing_cfg_file).rpartition("/")
        advice = ", or add plugins=<its file>" if group in ("task", "model") else ""
        return f"There is no {group} '{choice}'; choose from {', '.join(error.options)}{advice}."
    if unknown := re.match(r"Could not override '([^']+)'", str(error)):
        return f"{name} has no key '{unknown[1]}'; {_suggest(unknown[1], name)}."
    if ambiguous := re.match(r"Ambiguous value for argument '(.*)'", str(error)):
        return f"'{ambiguous[1].lstrip('+')}' has several values; add -m to sweep them, or write a list as [a,b]."
    if unset := re.search(r"Environment variable '(\w+)' not found", str(error)):
        return f"The configuration reads the environment variable {unset[1]}, which is not set; export {unset[1]}=..."
    return f"The configuration is wrong: {first_line(error)}; see --help."


def _suggest(key: str, name: str) -> str:
    keys = [known for known in _default_keys(name) if known != key]
    if close := [known for known in keys if known.endswith(f".{key}")]:
        return f"try {' or '.join(close)}"
    if name == "eval" and key in _default_keys("train", "task=imagenet") and key not in _default_keys(name):
        return "it is a key of train, so leave it out here"
    close = difflib.get_close_matches(key, keys, 2)
    return f"try {' or '.join(close)}" if close else "see --help for the keys"


def _default_keys(name: str, *overrides: str) -> list[str]:
    with own_hydra(), hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        defaults: Any = OmegaConf.to_container(hydra.compose(name, list(overrides)))
    return [*flatten(defaults), "sweep"]
