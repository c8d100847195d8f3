"""Variants by name."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from robust_attention.attention.interface import Variant
from robust_attention.errors import UserError
from robust_attention.plugins.registry import Registry

V = TypeVar("V", bound=type[Variant])

HOST_SETTINGS = ("name", "layers", "share_qk")

VARIANTS = Registry[Variant]("attention variant", "register", "attention")


def register(name: str) -> Callable[[V], V]:
    """A class decorator that makes `attention=<name>` work. Running it again in a notebook replaces the variant."""
    VARIANTS.require_name(name, r".+")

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
        VARIANTS.add(name, variant)
        return variant

    return add


def variant_names() -> list[str]:
    return VARIANTS.names()


def variant_class(name: object) -> type[Variant]:
    return VARIANTS.get(name)


def variant_options(variant: type[Variant]) -> dict[str, Any]:
    """A variant's own options and their defaults, `inspect.Parameter.empty` where there is none."""
    _site, *options = inspect.signature(variant).parameters.values()
    return {option.name: option.default for option in options}
