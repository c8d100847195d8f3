"""Frozen copies of the code, for jobs that start later."""

import json
import shutil
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from robust_attention.files import ABANDONED_SECONDS
from robust_attention.plugins.helpers import frozen_copy, frozen_helpers
from robust_attention.version import CONF, PACKAGE, SLURM_SCRIPTS, SNAPSHOT_RECORD, code_version, hash_files, read_files


def take_snapshot(parent: Path, plugins: Sequence[Path]) -> Path:
    """A folder for PYTHONPATH, with the package, its configs and those plug-ins with their helpers.

    Equal code shares one folder.
    """
    files = {f"{PACKAGE.name}/{name}": content for name, content in read_files(PACKAGE).items()}
    files |= {f"{PACKAGE.name}/conf/{name}": content for name, content in read_files(CONF).items()}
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
    files[SNAPSHOT_RECORD] = json.dumps(
        {**code_version()._asdict(), "plugins": copies, "helpers": helpers}, indent=2
    ).encode()

    folder = parent.absolute() / hash_files(files)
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
