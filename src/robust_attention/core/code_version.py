"""Which code is running, and frozen copies of it for jobs that start later."""

import hashlib
import json
import shutil
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from robust_attention.core.plugin_helpers import Helper, find_helpers
from robust_attention.files import ABANDONED_SECONDS
from robust_attention.hashing import digest

VERSION = "0.1.0"  # pyproject.toml reads it here, since a bare checkout has no metadata.
PACKAGE = Path(__file__).resolve().parents[1]
# A wheel or a snapshot has these inside the package; a checkout has them at its top.
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parents[1] / "conf"

SLURM_SCRIPTS = PACKAGE / "slurm" if (PACKAGE / "slurm").is_dir() else PACKAGE.parents[1] / "slurm"
_RECORD = "snapshot.json"


class CodeVersion(NamedTuple):
    source: str  # a hash of the package's Python files
    commit: str | None  # None unless it comes from a checkout
    diff: str  # of the source and configs, from that commit


def _files(folder: Path) -> dict[str, bytes]:
    found = (file for file in sorted(folder.rglob("*")) if file.is_file() and "__pycache__" not in file.parts)
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in found}


def _hash(files: dict[str, bytes]) -> str:
    return digest({name: hashlib.sha256(content).hexdigest() for name, content in files.items()}, 12)


@cache
def _own_record() -> dict[str, Any]:
    file = PACKAGE.parent / _RECORD
    return json.loads(file.read_bytes()) if file.is_file() else {}


@cache
def code_version() -> CodeVersion:
    """As it was when first asked for, since files may be edited while a job runs."""
    source = _hash({name: content for name, content in _files(PACKAGE).items() if name.endswith(".py")})
    if record := _own_record():
        return CodeVersion(source, record["commit"], record["diff"])
    commit = _git("describe", "--always", "--dirty", "--abbrev=12").strip()
    untracked = _git("ls-files", "--others", "--exclude-standard", "-z", "src", "conf").split("\0")[:-1]
    plain = "diff", "--no-ext-diff", "--no-color"
    diffs = [
        _git(*plain, "HEAD", "--", "src", "conf"),
        *(_git(*plain, "--no-index", "/dev/null", name) for name in untracked),
    ]
    return CodeVersion(source, commit or None, "".join(diffs))


def _git(*arguments: str) -> str:
    checkout = PACKAGE.parents[1]
    if not (checkout / ".git").exists() or PACKAGE.parent.name != "src":
        return ""
    try:
        done = subprocess.run(["git", "--no-optional-locks", *arguments], cwd=checkout, capture_output=True)
    except OSError:
        return ""
    return done.stdout.decode(errors="replace")


def take_snapshot(parent: Path, plugins: Sequence[Path]) -> Path:
    """A folder for PYTHONPATH, with the package, its configs and those plug-ins with their helpers.

    Equal code shares one folder.
    """
    files = {f"{PACKAGE.name}/{name}": content for name, content in _files(PACKAGE).items()}
    files |= {f"{PACKAGE.name}/conf/{name}": content for name, content in _files(CONF).items()}
    files |= {
        f"{PACKAGE.name}/slurm/{name}": (SLURM_SCRIPTS / name).read_bytes() for name in ("read_site.sh", "requeue.sh")
    }
    copies = {str(file): f"plugins/{index}/{file.name}" for index, file in enumerate(dict.fromkeys(plugins))}
    files |= {copy: frozen_copy(Path(file)).read_bytes() for file, copy in copies.items()}
    helpers: dict[str, dict[str, Any]] = {file: {} for file in copies}
    for file, copy in copies.items():
        for name, helper in frozen_helpers(Path(file)).items():
            helpers[file][name] = {"file": str(helper.file), "copy": f"{copy}.helpers/{name}.py"}
            files[helpers[file][name]["copy"]] = helper.source
    files[_RECORD] = json.dumps({**code_version()._asdict(), "plugins": copies, "helpers": helpers}, indent=2).encode()

    folder = parent.absolute() / _hash(files)
    if not folder.is_dir():
        parent.mkdir(parents=True, exist_ok=True)
        for leftover in parent.glob(".partial*"):
            with suppress(OSError):
                if time.time() - leftover.stat().st_mtime > ABANDONED_SECONDS:
                    shutil.rmtree(leftover)
        partial = Path(tempfile.mkdtemp(dir=parent, prefix=".partial"))
        try:
            for name, content in files.items():
                (partial / "code" / name).parent.mkdir(parents=True, exist_ok=True)
                (partial / "code" / name).write_bytes(content)
            (partial / "code").rename(folder)
        except OSError:
            if not folder.is_dir():  # Else another submission was quicker.
                raise
        finally:
            shutil.rmtree(partial)
    return folder


def frozen_copy(plugin: Path) -> Path:
    """When running from a snapshot, its copy of that file."""
    copy = _own_record().get("plugins", {}).get(str(plugin))
    return PACKAGE.parent / copy if copy else plugin


def frozen_helpers(plugin: Path) -> dict[str, Helper]:
    """When running from a snapshot, its copies of that plug-in's helpers. Otherwise the files as they are now."""
    copies = _own_record().get("helpers", {}).get(str(plugin))
    if copies is None:
        return find_helpers(plugin)
    return {
        name: Helper(Path(one["file"]), (PACKAGE.parent / one["copy"]).read_bytes()) for name, one in copies.items()
    }


def read_shipped_config(file: str) -> dict[str, Any]:
    """A file of `conf/`, without its `defaults` applied or its interpolations resolved."""
    return deepcopy(_shipped_config(file))


@cache
def _shipped_config(file: str) -> dict[str, Any]:
    return yaml.safe_load((CONF / file).read_text(encoding="utf-8"))


def group_choices(group: str) -> list[str]:
    """The shipped configs of a group."""
    return sorted(file.stem for file in (CONF / group).glob("*.yaml"))
