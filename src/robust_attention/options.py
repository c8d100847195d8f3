"""Declares options by their type and range, and checks them with pydantic. An error is one line that names the key.

A group of options is a frozen dataclass derived from `Options`. A single value is checked with `require`.
"""

import inspect
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from fractions import Fraction
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Literal, TypeVar, Union, get_args, get_origin

from annotated_types import Interval, MinLen
from pydantic import BeforeValidator, TypeAdapter, ValidationError

from robust_attention.errors import UserError

T = TypeVar("T")

Count = Annotated[int, Interval(ge=1)]
CountOrZero = Annotated[int, Interval(ge=0)]
Finite = Annotated[float, Interval(gt=-math.inf, lt=math.inf)]
Positive = Annotated[float, Interval(gt=0, lt=math.inf)]
NonNegative = Annotated[float, Interval(ge=0, lt=math.inf)]
Share = Annotated[float, Interval(ge=0, le=1)]
PositiveShare = Annotated[float, Interval(gt=0, le=1)]
ShareBelowOne = Annotated[float, Interval(ge=0, lt=1)]
InnerShare = Annotated[float, Interval(gt=0, lt=1)]
# A name or a path. YAML and Hydra read 2024 as a number and true as a flag, so use it through `str`.
Name = Annotated[str, BeforeValidator(lambda one: str(one) if isinstance(one, int | float | Path) else one), "a name"]
OneOrMore = Union[T, Annotated[Sequence[T], MinLen(1)]]  # noqa: UP007 (mypy takes `T | ...` for no alias)
Budget = Annotated[float | str, "a budget such as 4/255"]


@dataclass(frozen=True, kw_only=True)
class Options:
    """Making one checks each field against its annotation. Values are kept as they were given, since they are hashed.

    A subclass's `__post_init__` adds the checks that concern several fields.
    """

    key_prefix: ClassVar[str] = ""  # its group on the command line, such as "optim"

    def __post_init__(self) -> None:
        for name, kind in _own_annotations(type(self)).items():
            require(self.key(name), getattr(self, name), kind)

    def checked(self, option: str) -> Any:
        """Its value as its annotation makes it: with a whole number as a float, where it wants one."""
        return require(self.key(option), getattr(self, option), _own_annotations(type(self))[option])

    def each(self, option: str) -> list[Any]:
        """The distinct values of an option that takes one or several."""
        return list(dict.fromkeys(as_list(self.checked(option))))

    @classmethod
    def key(cls, option: str) -> str:
        return f"{cls.key_prefix}.{option}" if cls.key_prefix else option


def _own_annotations(options: type[Options]) -> dict[str, Any]:
    """A plug-in's new fields are not checked, since its annotations may be only hints."""
    kinds: dict[str, Any] = {}
    for base in reversed(options.__mro__):
        is_own = base.__module__.startswith("robust_attention.")
        kinds |= {
            name: kind if is_own else kinds.get(name, Any) for name, kind in inspect.get_annotations(base).items()
        }
    return {field.name: kinds[field.name] for field in fields(options)}


def require(key: str, value: Any, kind: Any) -> Any:
    """Returns the value, with a whole number as a float where `kind` wants one.

    Args:
        kind: an annotation, such as `Count | None` or `Literal["raw", "ema"]`.
    """
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, kind):  # It was checked when it was made.
        return value
    try:
        return type_adapter(kind).validate_python(list(value) if isinstance(value, tuple) else value, strict=True)
    except ValidationError:
        raise UserError(f"{key} is {value!r}; {_advice(kind)}.") from None


@cache
def type_adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _advice(kind: Any) -> str:
    kinds = [one for one in (get_args(kind) if _is_union(kind) else [kind]) if one is not NoneType]
    if all(get_origin(one) is Literal for one in kinds):
        return f"choose from {', '.join(str(choice) for one in kinds for choice in get_args(one))}"
    return f"give {_describe(kind)}"


def _is_union(kind: Any) -> bool:
    return get_origin(kind) in (Union, UnionType)


def _describe(kind: Any) -> str:
    origin, parts = get_origin(kind), get_args(kind)
    if _is_union(kind):
        *others, last = texts = [_describe(one) for one in parts if one is not NoneType]
        if last == f"a list, each {', or '.join(others)}":
            texts = [*others, "a list of those"]
        return ", or ".join(texts)
    if origin is Literal:
        return f"one of {', '.join(map(str, parts))}" if len(parts) > 1 else str(parts[0])
    if origin is Annotated:
        if isinstance(parts[-1], str):
            return parts[-1]
        return _describe_range(parts[0], parts[1]) if isinstance(parts[1], Interval) else _describe(parts[0])
    if origin in (list, Sequence):
        return "a list" if parts[0] is Any else f"a list, each {_describe(parts[0])}"
    if origin in (dict, Mapping):
        return "a group of options, each set as a key of its own"
    return {bool: "true or false", int: "a whole number", float: "a number", str: "text"}.get(kind, str(kind))


def _describe_range(kind: type, limits: Interval) -> str:
    if kind is int:
        ends = f"of at least {limits.ge}" if limits.le is None else f"from {limits.ge} to {limits.le}"
        return f"a whole number {ends}"
    low = f"({limits.gt:g}" if limits.ge is None else f"[{limits.ge:g}"
    high = f"{limits.lt:g})" if limits.le is None else f"{limits.le:g}]"
    return f"a number in {low}, {high}"


def require_multiple(name: str, value: int, part_name: str, part: int) -> None:
    if value % part:
        raise UserError(f"{name}={value} is no multiple of {part_name}={part}; change one of them.")


def require_choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise UserError(f"{name} is {value!r}; choose from {', '.join(choices)}.")
    return value


def require_known(owner: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise UserError(f"{owner} has no option '{name}'; its options are {', '.join(known)}.")


def parse_budget(name: str, value: object, norm: str = "Linf") -> float:
    try:
        above, slash, below = str(value).replace(" ", "").partition("/")
        budget = float(Fraction(above) / Fraction(below if slash else 1))
    except (ValueError, ZeroDivisionError):
        raise UserError(f"{name} is {value!r}; give a budget such as 4/255.") from None
    if budget < 0:
        raise UserError(f"{name} is {value}; give a budget that is not negative, such as 4/255.")
    if budget >= 1 and norm == "Linf":
        raise UserError(
            f"{name} is {value}, but pixels range from 0 to 1; for {budget:g} grey levels write {budget:g}/255."
        )
    return budget


def as_list(value: Any) -> list[Any]:
    """For options that take one value or several."""
    return list(value) if isinstance(value, list | tuple) else [value]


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
