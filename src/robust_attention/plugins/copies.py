"""The copies of its plug-ins that a run or an export keeps. They are only written here, and never run."""

from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from robust_attention.errors import UserError
from robust_attention.files import atomic_write
from robust_attention.hashing import digest

FOLDER = "plugins"


def write_plugin_copies(parent: Path, sources: Mapping[str, str]) -> None:
    """Writes `<parent>/plugins/`. If that has other code, as after a resume with edited helpers, it stays."""
    for path in map(PurePosixPath, sources):  # The names may come from somebody else's checkpoint.
        if path.is_absolute() or ".." in path.parts or "\\" in str(path) or path.suffix != ".py":
            raise UserError(f"The checkpoint has a plug-in named {path}, which is no file name; use an unedited copy.")
    contents = {name: text.encode(errors="surrogateescape") for name, text in sources.items()}
    folder = parent / FOLDER
    if any((folder / name).is_file() and (folder / name).read_bytes() != one for name, one in contents.items()):
        folder = parent / f"{FOLDER}-{digest(dict(sources), 8)}"
    for name, content in contents.items():
        with atomic_write(folder / name) as stream:
            stream.write(content)


def find_plugin_copy(checkpoint: Path, name: str) -> Path | None:
    """That plug-in in the run or the export that holds the checkpoint."""
    copies = (folder / FOLDER / Path(name).name for folder in checkpoint.parents[:2])
    return next(filter(Path.is_file, copies), None)
