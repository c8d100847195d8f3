"""Takes paths, user names, host names, e-mail addresses and git remotes out of stored values and texts."""

import getpass
import io
import re
import socket
import subprocess
import tokenize
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate
from pathlib import PurePath
from typing import Any

from robust_attention.config.overrides import PATH_KEY
from robust_attention.runs.weight_source import PREFIXES
from robust_attention.version import PACKAGE

_ANONYMOUS = "anonymous"
_NOBODY = ("root", "localhost", "user", "admin")  # They name no one, and are words of our own files.
_MODEL_PREFIX = "|".join(PREFIXES)
_PART = r"""/[^\s/'"`,;:=()\[\]{}]+"""
# A path in running text. It starts with /, ~ or a dot, perhaps after hf/ or timm/.
_PATH = re.compile(rf"(?<![\w./~*)\]}}>-])(?:{_MODEL_PREFIX})?(?:~|\.\.?|{_PART})(?:{_PART})+/?")
_PATH_ENDINGS = ("path", "dir", "root", "folder", "file", "filename")  # of keys, also of plug-ins and callbacks
_ON_THE_HUB = re.compile(rf"(hf:|{_MODEL_PREFIX})\w[\w.-]*(/[\w.-]+)?([:@][\w.-]+)?")
_HOME = re.compile(r"/(?:home|Users)/([\w.-]+)")
# With a known ending, since q@k.mT is a matrix product.
_ADDRESS = re.compile(r"[\w.+-]+@(?!self\.)([\w-]+\.)+([a-z]{2}|com|org|edu|net|gov|dev|info|example)\b(:[\w./-]+)?")


class Anonymiser:
    def __init__(self, paths: Iterable[str]) -> None:
        """`paths` are those that the runs are known to have used, whose owners are also taken out."""
        known = sorted({path for path in paths if len(PurePath(path).parts) > 2 and path[0] in "/~"}, key=len)
        self._known_paths = known[::-1]
        self._short_names: dict[str, str] = {}
        names = {*_own_names(), *(name for path in known for name in _HOME.findall(path))}
        wanted = sorted((name for name in names if len(name) > 1 and name not in _NOBODY), key=len, reverse=True)
        self._names = re.compile(
            rf"(?<![^\W_])(?:{'|'.join(map(re.escape, wanted)) or '(?!)'})(?![^\W_])", re.IGNORECASE
        )

    def content(self, value: Any, key: str = "") -> Any:
        """Of a JSON or YAML file. Keys stay as they are."""
        if isinstance(value, Mapping):
            return {name: self.content(inner, str(name)) for name, inner in value.items()}
        if isinstance(value, list):
            return [self.content(inner, key) for inner in value]
        if isinstance(value, str):
            if re.match(f"({_MODEL_PREFIX})*~?/", value):
                return self.text(self._short_name(value))
            return self.text(_last_part(value) if key.endswith(_PATH_ENDINGS) else value)
        return value

    def word(self, word: str) -> str:
        """Of a command line, where a path may also be relative."""
        key, equals, value = word.partition("=")
        if equals and (PATH_KEY.fullmatch(key) or key.endswith(("sweep", *_PATH_ENDINGS))):
            paths = (one.strip("'\" ") for one in value.strip("[]").split(","))
            names = ",".join(map(_last_part, paths))
            word = f"{key}=[{names}]" if value.startswith("[") else f"{key}={names}"
        elif not equals:
            word = _last_part(word)
        return self.text(word)

    def text(self, text: str) -> str:
        for path in self._known_paths:  # These may have spaces.
            text = text.replace(path, self._short_name(path)) if " " in path else text
        text = _PATH.sub(lambda path: self._short_name(path[0]), _ADDRESS.sub(_ANONYMOUS, text))
        # An override's key stays, as in trainer.max_steps=1 for a user named max.
        parts = re.split(r"(\b[\w.]+=)", text)
        return "".join(one if place % 2 else self._names.sub(_ANONYMOUS, one) for place, one in enumerate(parts))

    def source(self, code: str) -> str:
        """Changes only the comments and the strings of Python code."""
        lines = io.StringIO(code).readlines()
        starts = [0, *accumulate(map(len, lines))]
        for token in reversed(list(tokenize.generate_tokens(iter(lines).__next__))):
            if tokenize.tok_name[token.type] in ("COMMENT", "STRING", "FSTRING_MIDDLE"):
                start, end = (starts[line - 1] + column for line, column in (token.start, token.end))
                code = code[:start] + self.text(code[start:end]) + code[end:]
        return code

    def _short_name(self, path: str) -> str:
        """Its last part. Two paths never get the same, or the runs that they tell apart would share a row."""
        path = path.rstrip("/")
        if path not in self._short_names:
            name, taken = _last_part(path), set(self._short_names.values())
            candidates = (name if number == 1 else f"{number}-{name}" for number in range(1, len(taken) + 2))
            self._short_names[path] = next(one for one in candidates if one not in taken)
        return self._short_names[path]


def _last_part(path: str) -> str:
    """The name of something on the Hub stays whole."""
    return path if _ON_THE_HUB.fullmatch(path) else PurePath(path).name or "."


def _own_names() -> Iterator[str]:
    """Of this user and machine, and what git knows of the user and of the remotes."""
    with suppress(KeyError, OSError):  # A container's user may have no name.
        yield getpass.getuser()
    host = socket.gethostname()
    yield from (host, host.partition(".")[0])
    for folder in (".", PACKAGE):
        with suppress(OSError):  # There is no git.
            command = ["git", "config", "--get-regexp", r"^(user\.name|user\.email|remote\..*\.url)$"]
            for line in subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout.splitlines():
                value = line.partition(" ")[2]
                yield value
                if remote := re.search(r"[^/@]+\.\w+[:/](([\w.-]+)/[\w.-]+?)(\.git)?/?$", value):
                    yield from (remote[1], remote[2])
