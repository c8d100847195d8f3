"""Variants by name."""

import inspect
import logging
from collections.abc import Callable
from typing import Any, TypeVar

from robust_attention.attention.interface import Variant
from robust_attention.errors import UserError
from robust_attention.plugins.loading import NEWER_VARIANTS, note_definition, plugin_of

log = logging.getLogger(__name__)

V = TypeVar("V", bound=type[Variant])

HOST_SETTINGS = ("name", "layers", "share_qk")

_variants: dict[str, type[Variant]] = {}


def register(name: str) -> Callable[[V], V]:
    """A class decorator that makes `attention=<name>` work. Running it again in a notebook replaces the variant."""
    if not isinstance(name, str):
        raise UserError('@register needs a name; write @register("my_variant").')

    def add(variant: V) -> V:
        if not (isinstance(variant, type) and issubclass(variant, Variant)):
            raise UserError(f"'{name}' is not a variant; derive it from robust_attention.attention.Variant.")
        if any(
            one.kind in (one.VAR_KEYWORD, one.VAR_POSITIONAL) for one in inspect.signature(variant).parameters.values()
        ):
            raise UserError(f"The __init__ of '{name}' takes *args or **kwargs; name each option, with its default.")
        for option in variant_options(variant):
            if option in HOST_SETTINGS:
                raise UserError(f"The option '{option}' of '{name}' is a setting of the host; rename it.")
        taken_by = _variants.get(name)
        if name in NEWER_VARIANTS and taken_by is not None and plugin_of(taken_by) is None:
            log.warning("attention=%s is your own variant here, and not the built-in one of that name.", name)
            taken_by = None
        note_definition(name, variant, taken_by)
        _variants[name] = variant
        return variant

    return add


def variant_names() -> list[str]:
    return sorted(_variants)


def variant_class(name: object) -> type[Variant]:
    if not isinstance(name, str) or name not in _variants:
        known = ", ".join(variant_names())
        raise UserError(f"There is no attention variant {name!r}; choose from {known}, or add plugins=<its file>.")
    return _variants[name]


def variant_options(variant: type[Variant]) -> dict[str, Any]:
    """A variant's own options and their defaults, `inspect.Parameter.empty` where there is none."""
    _site, *options = inspect.signature(variant).parameters.values()
    return {option.name: option.default for option in options}
