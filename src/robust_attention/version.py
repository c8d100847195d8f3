"""Which code is running, and where its shipped configs are."""

import hashlib
import json
import subprocess
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from robust_attention.hashing import digest

VERSION = "0.1.0"  # pyproject.toml reads it here, since a bare checkout has no metadata.
PACKAGE = Path(__file__).resolve().parent
# A wheel or a snapshot has these inside the package; a checkout has them at its top.
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parents[1] / "conf"

SLURM_SCRIPTS = PACKAGE / "slurm" if (PACKAGE / "slurm").is_dir() else PACKAGE.parents[1] / "slurm"
SNAPSHOT_RECORD = "snapshot.json"


class SourceVersion(NamedTuple):
    source: str  # a hash of the package's Python files
    commit: str | None  # None unless it comes from a checkout
    diff: str  # of the source and configs, from that commit


def read_files(folder: Path) -> dict[str, bytes]:
    found = (file for file in sorted(folder.rglob("*")) if file.is_file() and "__pycache__" not in file.parts)
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in found}


def hash_files(files: dict[str, bytes]) -> str:
    return digest({name: hashlib.sha256(content).hexdigest() for name, content in files.items()}, 12)


@cache
def snapshot_record() -> dict[str, Any]:
    file = PACKAGE.parent / SNAPSHOT_RECORD
    return json.loads(file.read_bytes()) if file.is_file() else {}


@cache
def code_version() -> SourceVersion:
    """As it was when first asked for, since files may be edited while a job runs."""
    source = hash_files({name: content for name, content in read_files(PACKAGE).items() if name.endswith(".py")})
    if record := snapshot_record():
        return SourceVersion(source, record["commit"], record["diff"])
    commit = _git("describe", "--always", "--dirty", "--abbrev=12").strip()
    untracked = _git("ls-files", "--others", "--exclude-standard", "-z", "src", "conf").split("\0")[:-1]
    plain = "diff", "--no-ext-diff", "--no-color"
    diffs = [
        _git(*plain, "HEAD", "--", "src", "conf"),
        *(_git(*plain, "--no-index", "/dev/null", name) for name in untracked),
    ]
    return SourceVersion(source, commit or None, "".join(diffs))


def _git(*arguments: str) -> str:
    checkout = PACKAGE.parents[1]
    if not (checkout / ".git").exists() or PACKAGE.parent.name != "src":
        return ""
    try:
        done = subprocess.run(["git", "--no-optional-locks", *arguments], cwd=checkout, capture_output=True)
    except OSError:
        return ""
    return done.stdout.decode(errors="replace")


def read_shipped_config(file: str) -> dict[str, Any]:
    """A file of `conf/`, without its `defaults` applied or its interpolations resolved."""
    return deepcopy(_shipped_config(file))


@cache
def _shipped_config(file: str) -> dict[str, Any]:
    return yaml.safe_load((CONF / file).read_text(encoding="utf-8"))


def group_choices(group: str) -> list[str]:
    """The shipped configs of a group."""
    return sorted(file.stem for file in (CONF / group).glob("*.yaml"))
