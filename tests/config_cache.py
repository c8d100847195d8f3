"""Spares the tests' many commands most of the third of a second that Hydra takes to compose a config.

The shipped files are composed once for each choice of them, and Hydra's own function then applies a command's values.
`test_a_sweeps_jobs_are_those_that_hydra_composes` compares the result with that of `hydra.main`.
"""

import contextlib
import functools
import pickle

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from robust_attention.config import composing
from robust_attention.version import CONF, group_choices

_compose = composing._hydra_compose
_parse = functools.cache(lambda override: OverridesParser.create().parse_override(override))
_composed = {}


def _compose_from_cache(line, overrides):
    choices = tuple(filter(_chooses_files, overrides))
    if line.config_dir is not None or not all(map(_is_shipped, choices)):
        return _compose(line, overrides)
    if (line.command, choices) not in _composed:
        _composed[line.command, choices] = pickle.dumps(_compose(line, choices))
    config = pickle.loads(_composed[line.command, choices])
    with contextlib.suppress(HydraException):
        ConfigLoaderImpl._apply_overrides_to_config([_parse(one) for one in overrides if one not in choices], config)
        HydraConfig.instance().cfg = config
        return config
    return _compose(line, overrides)


def _chooses_files(override):
    parsed = _parse(override)
    return parsed.is_hydra_override() or "/" in parsed.key_or_group or (CONF / parsed.key_or_group).is_dir()


def _is_shipped(override):
    parsed = _parse(override)
    return parsed.key_or_group.startswith("hydra.") or parsed.value() in group_choices(parsed.key_or_group)


def install():
    composing._hydra_compose = _compose_from_cache
