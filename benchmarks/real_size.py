"""Measures the work that grows with a project: system calls, planning time, bytes read, log size and memory.

python benchmarks/real_size.py [imagenet_c] [planning] [report] [log] [long_line] [--files 50]

It builds its own data in a temporary folder. It needs Linux, and `imagenet_c` needs strace.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from robust_attention.data.images.classes import imagenet_classes
from robust_attention.robustness.suites.grid import SEVERITIES, STANDARD

TINY = "model=vit_digits model.width=16 model.depth=1 model.heads=1 trainer.accelerator=cpu data.workers=0"


def command(arguments: str, wrapper: Sequence[str] = ()) -> tuple[str, float]:
    """What it printed, and its seconds."""
    start = time.perf_counter()
    program = [*wrapper, sys.executable, "-m", "robust_attention", *arguments.split()]
    done = subprocess.run(program, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=True)
    return done.stdout.decode(), time.perf_counter() - start


def python(code: str) -> str:
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


def class_folders(root: Path, files: int, size: int) -> None:
    """ImageNet's 1,000 classes. The files are hard links, which take no room."""
    root.mkdir(parents=True)
    Image.new("RGB", (size, size)).save(image := root.with_suffix(".jpg"))
    for name in imagenet_classes():
        (root / name).mkdir()
        for index in range(files):
            os.link(image, root / name / f"{index}.JPEG")
    image.unlink()


def imagenet() -> str:
    if not Path("imagenet").exists():
        class_folders(Path("imagenet/train"), 2, 32)
        class_folders(Path("imagenet/val"), 1, 32)
    return "task=imagenet data.root=imagenet"


def imagenet_c(files: int) -> None:
    for name in STANDARD:
        for severity in SEVERITIES:
            class_folders(Path("c", name, str(severity)), files, 224)
    command(f"train {imagenet()} {TINY} batch_size=8 trainer.max_steps=1 run_dir=scored")

    check = (
        "import time; from pathlib import Path; from robust_attention.data.images.folders import read_class_folders\n"
        "sets = [read_class_folders(folder) for folder in Path('c').glob('*/[1-5]')]\n"
        "start = time.perf_counter(); [images.stamp() for images in sets]; print(time.perf_counter() - start)"
    )
    print(f"Checking that none of {75_000 * files:,} files has changed: {float(python(check)):.1f} s", flush=True)

    def stat_calls(arguments: str) -> int:
        command(arguments, ["strace", "--follow-forks", "--summary-only", "--trace=%%stat", "--output=calls"])
        return int(Path("calls").read_text().splitlines()[-1].split()[3])

    usual = stat_calls("eval checkpoint=scored")  # mostly Python's imports
    evaluate = "eval checkpoint=scored suite=imagenet_c suites.imagenet_c.root=c suites.imagenet_c.samples=10"
    for title in ("the first time", "when all is done"):
        calls = stat_calls(evaluate) - usual
        print(f"ImageNet-C with {75_000 * files:,} files, {title}: {calls:,} stat calls, beside any eval's {usual:,}")


def planning() -> None:
    Path("bin").mkdir()
    for name, output in {"squeue": "", "sinfo": "gpu:4", "sbatch": ""}.items():
        Path("bin", name).write_text(f"#!/bin/sh\nprintf '{output}'\n")
        Path("bin", name).chmod(0o755)
    os.environ["PATH"] = f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}"
    sweep = f"train -m {imagenet()} attention=softmax,symmetric,rpc,elliptical hydra/launcher=slurm"
    for seeds in (1, 1, 50):
        _, seconds = command(f"{sweep} hydra.launcher.dry_run=true seed=range({seeds})")
        print(f"Planning {4 * seeds} DeiT-tiny jobs: {seconds:.1f} s")


def report() -> None:
    command(f"train {imagenet()} batch_size=2 trainer.max_steps=1 debug=quick run_dir=runs/0")
    for number in range(1, 180):
        shutil.copytree("runs/0", f"runs/{number}", copy_function=os.link)
    code = (
        "from robust_attention.report.load import collect\n"
        "print(open('/proc/self/io').read()); collect(['runs']); print(open('/proc/self/io').read())"
    )
    before, after = map(int, re.findall(r"rchar: (\d+)", python(code)))
    stored = 180 * Path("runs/0/checkpoints/last.ckpt").stat().st_size
    print(f"Collecting 180 runs for a report: {(after - before) / 1e6:.1f} MB read, of {stored / 1e9:.1f} GB")


def log() -> None:
    printed, _ = command(f"train {TINY} batch_size=8 trainer.max_epochs=20 run_dir=logged")
    lines = [line for line in printed.splitlines() if line.startswith("Epoch")]
    print(f"The log of 20 epochs: {len(printed):,} characters, with {len(lines)} lines of progress")


def long_line() -> None:
    code = (
        "from robust_attention.data.text.corpus import Corpus\n"
        "from robust_attention.data.text.tokens import encode_for_training\n"
        "encode_for_training(Corpus(root='.').train()); print(open('/proc/self/status').read())"
    )
    megabyte = "".join(f"word{index:05} " for index in range(100_000))
    for megabytes in (50, 500):
        with Path("train.txt").open("w") as stream:
            stream.writelines([megabyte] * megabytes)
        (peak,) = re.findall(r"VmHWM:\s*(\d+)", python(code))  # Unlike ru_maxrss, this leaves out the parent's.
        print(f"Encoding one line of {megabytes} MB: {int(peak) / 1024:,.0f} MiB at the peak")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--files", type=int, default=50, help="in each class folder of ImageNet-C")
    options = parser.parse_args()
    parts = {"imagenet_c": lambda: imagenet_c(options.files)} | {
        part.__name__: part for part in (planning, report, log, long_line)
    }
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"there is no part {min(unknown)}; choose from {', '.join(parts)}")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["ROBUST_ATTENTION_CACHE"] = str(Path("cache").absolute())
        for name in options.parts or parts:
            parts[name]()


if __name__ == "__main__":
    main()
