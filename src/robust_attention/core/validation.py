"""Checks of option values, with messages that name the option."""

import inspect
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar

from robust_attention.errors import UserError

T = TypeVar("T")


def require_integer(name: str, value: object, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
        raise UserError(f"{name} is {value!r}; give a whole number of at least {minimum}.")
    return value


def require_number(name: str, value: object, interval: str) -> float:
    """`interval` is written as in mathematics: "[0, 1)" or "(0, inf]"."""
    low, high = (float(end) for end in interval[1:-1].split(","))
    number = float(value) if isinstance(value, int | float) and not isinstance(value, bool) else math.nan
    above = number > low or (number == low and interval[0] == "[")
    below = number < high or (number == high and interval[-1] == "]")
    if not (above and below):
        raise UserError(f"{name} is {value!r}; give a number in {interval}.")
    return number


def require_range(name: str, value: Any, interval: str, example: str) -> None:
    ends = [require_number(f"An end of {name}", end, interval) for end in as_list(value)]
    if len(ends) != 2 or ends[0] > ends[1]:
        raise UserError(f"{name} is {value}; give [least,most], such as {example}.")


def require_multiple(name: str, value: int, part_name: str, part: int) -> None:
    if value % part:
        raise UserError(f"{name}={value} is no multiple of {part_name}={part}; change one of them.")


def require_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise UserError(f"{name} is {value!r}; give true or false.")
    return value


def require_choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise UserError(f"{name} is {value!r}; choose from {', '.join(choices)}.")
    return value


def require_known(owner: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise UserError(f"{owner} has no option '{name}'; its options are {', '.join(known)}.")


def as_list(value: Any) -> list[Any]:
    """For options that take one value or several."""
    return list(value) if isinstance(value, list | tuple) else [value]


def distinct(name: str, value: Any, check: Callable[[str, Any], T]) -> list[T]:
    """One value or several, each checked and kept once."""
    values = [check(name, one) for one in as_list(value)]
    if not values:
        raise UserError(f"{name} is empty; give one value or more.")
    return list(dict.fromkeys(values))


def from_options(build: Callable[..., T], owner: str, options: object) -> T:
    """Call `build(**options)`, naming an option that it lacks or misses."""
    if not isinstance(options, Mapping):
        raise UserError(f"{owner} is a group of options, not {options!r}; set them as {owner}.<option>=...")
    parameters = inspect.signature(build).parameters
    require_known(owner, options, parameters)
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in options:
            raise UserError(f"{owner}.{name} is not set; give it a value.")
    return build(**options)


def check_model_options(options: Mapping[str, Any]) -> None:
    """Checks those `model.*` options of our own backbones that are given."""
    for name in ("image_size", "patch_size", "context", "width", "depth", "heads", "decoder_depth"):
        if name in options:
            require_integer(f"model.{name}", options[name])
    for name in ("dropout", "attention_dropout", "drop_path", "decoder_dropout"):
        if name in options:
            require_number(f"model.{name}", options[name], "[0, 1)")
    if "mlp_ratio" in options:
        require_number("model.mlp_ratio", options["mlp_ratio"], "(0, inf)")
    for whole, part in (("width", "heads"), ("image_size", "patch_size")):
        if whole in options and part in options:
            require_multiple(f"model.{whole}", options[whole], f"model.{part}", options[part])
