"""`slurm/site.sh`: a cluster's settings, as shell, so that the sbatch scripts read the same file."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from robust_attention.errors import UserError
from robust_attention.version import PACKAGE, SLURM_SCRIPTS

_SHELLS_OWN = ("_", "SHLVL", "PWD", "OLDPWD")


def _site_file() -> Path | None:
    if named := os.environ.get("ROBUST_ATTENTION_SITE"):
        if not Path(named).is_file():
            raise UserError(f"ROBUST_ATTENTION_SITE names {named}, which is no file; correct or unset it.")
        return Path(named)
    return next(filter(Path.is_file, (top / "slurm/site.sh" for top in (Path(), PACKAGE.parents[1]))), None)


@contextmanager
def site_environment(wanted: bool) -> Iterator[None]:
    """Sets what the file sets. Jobs inherit it from here, so a later edit does not reach them."""
    file, before = _site_file() if wanted else None, dict(os.environ)
    if file is None:
        yield
        return
    script = 'set -e; source "$1" "$0"; env -0'
    done = subprocess.run(["bash", "-c", script, file, SLURM_SCRIPTS / "read_site.sh"], capture_output=True)
    if done.returncode:
        cause = os.fsdecode(done.stderr).strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise UserError(f"{file} fails ({cause}); mend it.")
    pairs = (os.fsdecode(entry).partition("=") for entry in done.stdout.split(b"\0") if entry)
    os.environ.update({name: value for name, _, value in pairs if name not in _SHELLS_OWN})
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
