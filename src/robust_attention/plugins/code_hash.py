"""Hashes a class by its code, for one that has no file to hash, such as a notebook's."""

import dis
import inspect
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from robust_attention.hashing import digest


def code_hash(definition: type) -> str:
    """Covers its bytecode and defaults, and the user's own functions, classes and values that it refers to.

    Line numbers and comments are left out. Libraries count by name.
    """
    return digest(_Describer(definition.__module__).describe(definition), 10)


def own_functions(definition: type) -> Iterator[FunctionType]:
    """The methods that were written in the class's body."""
    for member in vars(definition).values():
        function = inspect.unwrap(member) if callable(member) else member
        if not isinstance(function, FunctionType) or function.__globals__.get("__name__") != definition.__module__:
            continue
        is_generated = "__dataclass_fields__" in vars(definition) and function.__code__.co_name.startswith("__")
        if not is_generated:
            yield function


class _Describer:
    def __init__(self, home: str) -> None:
        self._home = home
        self._seen: set[int] = set()

    def describe(self, value: Any) -> Any:
        """Plain data that changes when the value's behaviour does."""
        if value is None or isinstance(value, int | float | complex | str | bytes | Path):
            return repr(value)
        if isinstance(value, list | tuple):
            return [self.describe(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(repr(self.describe(item)) for item in value)
        if isinstance(value, CodeType):
            return [value.co_code.hex(), value.co_names, value.co_varnames, self.describe(value.co_consts)]
        if id(value) in self._seen:
            return "seen"
        if isinstance(value, dict):
            self._seen.add(id(value))
            return [[self.describe(key), self.describe(item)] for key, item in value.items()]
        if isinstance(value, ModuleType):
            file = getattr(value, "__file__", None)
            return Path(file).read_bytes().hex() if file and self._is_users(value.__name__) else value.__name__
        if isinstance(value, property):
            return self.describe(value.fget)
        if isinstance(value, partial):
            return self.describe([value.func, value.args, *value.keywords.items()])
        if isinstance(value, type):
            return self._describe_class(value)
        if (callable(value) or isinstance(value, classmethod)) and hasattr(value, "__wrapped__"):
            return [self._describe_decorator(value), self.describe(value.__wrapped__)]
        if isinstance(value, FunctionType):
            return self._describe_function(value)
        if hasattr(value, "tolist"):  # A tensor or an array.
            return repr(value.tolist())
        if hasattr(value, "__dict__") and not callable(value) and self._is_users(type(value).__module__):
            self._seen.add(id(value))
            return self.describe([type(value), vars(value)])
        text = repr(value)
        return [self.describe(type(value)), getattr(value, "__name__", None) if " at 0x" in text else text]

    def _describe_class(self, definition: type) -> Any:
        if not self._is_users(definition.__module__):
            return f"{definition.__module__}.{definition.__qualname__}"
        self._seen.add(id(definition))
        members = [
            (name, member)
            for name, member in vars(definition).items()
            if not name.startswith(("__", "_abc_")) or isinstance(member, FunctionType)
        ]
        return self.describe([definition.__bases__, members])

    def _describe_decorator(self, wrapper: Any) -> Any:
        """A library's counts by its name and by what it was given, so `no_grad` differs from `enable_grad`."""
        if not isinstance(wrapper, FunctionType):
            return self.describe(type(wrapper))
        module = wrapper.__globals__.get("__name__")  # Its `__module__` is that of what it wraps.
        if self._is_users(module):
            return self._describe_function(wrapper)
        given = (getattr(one, "__self__", one) for one in inspect.getclosurevars(wrapper).nonlocals.values())
        kinds = [repr(one) if isinstance(one, int | float | str) else type(one).__qualname__ for one in given]
        return [module, wrapper.__code__.co_name, kinds]

    def _describe_function(self, function: FunctionType) -> Any:
        if not self._is_users(function.__module__):
            return f"{function.__module__}.{function.__qualname__}"
        self._seen.add(id(function))
        found = inspect.getclosurevars(function).nonlocals
        used = [
            (name, function.__globals__[name]) for name in _names(function.__code__) if name in function.__globals__
        ]
        keywords = list((function.__kwdefaults__ or {}).items())
        return self.describe([function.__code__, function.__defaults__, keywords, list(found.items()), used])

    def _is_users(self, module: str | None) -> bool:
        if module is None or module == self._home:
            return True
        if module.partition(".")[0] in {"robust_attention", *sys.stdlib_module_names}:
            return False
        file = getattr(sys.modules.get(module), "__file__", None)
        return file is not None and not {"site-packages", "dist-packages"} & set(Path(file).parts)


def _names(code: CodeType) -> Iterator[str]:
    """The globals that it reads, also in its lambdas and comprehensions."""
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
