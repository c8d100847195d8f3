"""What a release offers, read through its public interface alone. `released.json` has that of commit 5ac1e7c."""

import contextlib
import importlib
import inspect
import io
import os
import re
from pathlib import Path

from robust_attention.cli import main

FORMATS = Path(__file__).parents[1] / "formats"


def resolve(path):
    module, _, name = path.partition(":")
    found = importlib.import_module(module)
    for part in name.split("."):
        found = getattr(found, part)
    return found


def arguments(path):
    """Each as its name, its kind and its default; None for what cannot be called."""
    found = resolve(path)
    if not (inspect.isfunction(found) or inspect.isclass(found)) or path.endswith("Error"):
        return None
    return [
        [one.name, one.kind.name, None if one.default is one.empty else re.sub(r" at 0x\w+", "", repr(one.default))]
        for one in inspect.signature(found).parameters.values()
    ]


def _write(file, content):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_bytes(content)


def _write_data():
    """Byte by byte, so that no library's version changes a fingerprint. Readers go by content, not by suffix."""
    for number in range(1100):
        image = b"P6 2 2 255 " + bytes([number % 256, number // 256] * 6)
        _write(f"imagenet/{'train' if number > 5 else 'val'}/c{number % 3}/{number}.ppm", image)
        for split in ("training", "validation") if number < 10 else ():
            _write(f"ade20k/images/{split}/ADE_train_{number}.jpg", image)
            _write(f"ade20k/annotations/{split}/ADE_train_{number}.png", b"P5 2 2 255 " + bytes([1, 2, number, 150]))
    for split in ("train", "valid", "test"):
        _write(f"wikitext103/{split}.txt", "".join(f"w{n % 7} w{n % 50} the\n" for n in range(8000)).encode())
    for name, output in {"squeue": "", "sinfo": "gpu:4", "sbatch": ""}.items():
        _write(f"bin/{name}", f"#!/bin/sh\nprintf '{output}'\n".encode())
        Path("bin", name).chmod(0o755)


def run_folders(commands):
    """The folder of each command's run, as a dry run on a cluster lists it. It changes PATH and DATA_ROOT."""
    _write_data()
    os.environ.update(PATH=f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}", DATA_ROOT=str(Path.cwd()))
    folders = {}
    for command in commands:
        words = [word.replace("FORMATS", str(FORMATS)) for word in command.split()]
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            main("train", ["-m", *words, "hydra/launcher=slurm", "hydra.launcher.dry_run=true"])
        folders[command] = re.search(r"runs/\S+", printed.getvalue())[0]
    return folders
