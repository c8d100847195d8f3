"""Reads a user's YAML file, and refuses a wrong or boundless one in one line."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml

from robust_attention import limits
from robust_attention.errors import UserError, first_line
from robust_attention.files import read_text


def read_yaml_text(file: Path) -> str:
    """The text, once it is known to be YAML of a size that can be loaded."""
    limits.require_at_most(f"The size of {file} in bytes", file.stat().st_size, limits.CONFIG_BYTES, "give a config")
    text = read_text(file)
    with explaining_yaml_errors(file):
        _check_size(text, file)
    return text


@contextmanager
def explaining_yaml_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except yaml.MarkedYAMLError as error:
        line = f", at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = error.problem or first_line(error)
        fix = "indent with spaces" if "'\\t'" in problem else "mend it"
        raise UserError(f"{file} is not valid YAML{line} ({problem}); {fix}.") from error
    except yaml.YAMLError as error:
        raise UserError(f"{file} is not valid YAML ({first_line(error)}); save it as UTF-8 text.") from error


def _check_size(text: str, file: Path) -> None:
    """From the parser's events, which take no recursion and leave aliases as they are."""
    values = 0
    open_nodes: list[list] = []  # the anchor, the values before it, and the depth of its deepest child
    anchored: dict[str | None, tuple[int, int]] = {}  # each anchor's number of values, and its depth
    for event in yaml.parse(text, yaml.SafeLoader):
        size, depth = 0, 0
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append([event.anchor, values, 0])
            size = 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, inner = open_nodes.pop()
            depth = inner + 1
            anchored[anchor] = values - before, depth
        elif isinstance(event, yaml.AliasEvent):
            if any(node[0] == event.anchor for node in open_nodes):
                raise UserError(f"In {file}, the anchor {event.anchor} contains itself; write its content out.")
            size, depth = anchored.get(event.anchor, (1, 0))
        elif isinstance(event, yaml.ScalarEvent):
            size = 1
        values += size
        if open_nodes:
            open_nodes[-1][2] = max(open_nodes[-1][2], depth)
        if len(open_nodes) + depth > limits.NESTING:
            raise UserError(f"{file} is nested more than {limits.NESTING} levels deep; flatten it.")
        if values > limits.CONFIG_VALUES:
            raise UserError(f"{file} has more than {limits.CONFIG_VALUES:,} values, with its aliases; shorten it.")
