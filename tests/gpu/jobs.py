"""The jobs of `make test-gpu`: at their real size on a GPU, or tiny and on the CPU in a rehearsal."""

from pathlib import Path

from tests import layouts
from tests.commands import REHEARSAL, SAMPLES, stored

_TINY = "model.width=16", "model.depth=2", "model.heads=1", "batch_size=2", "data.workers=0", "suites.clean.samples=2"
_ALWAYS = "trainer.enable_progress_bar=false", "trainer.limit_val_batches=2"


def sized(full=(), tiny=()):
    """The overrides for this machine. A rehearsal asks for the precision that a GPU takes by default."""
    return (*_ALWAYS, *_TINY, "trainer.precision=bf16-mixed", *tiny) if REHEARSAL else (*_ALWAYS, *full)


def on_the_kernel():
    return ("attention.backend=triton",) if REHEARSAL else ()


def photographs(count):
    """The override for about `count` training images: ImageNet's own among the sample data, or else made-up ones."""
    root, count = Path("photographs").absolute(), 8 if REHEARSAL else count
    if SAMPLES is None:
        files = layouts.labelled_files(layouts.class_folders(Path("made-up").absolute(), "abcdefgh", size=(500, 375)))
    else:
        files = [(file, file.name.partition("_")[0]) for file in sorted(SAMPLES.glob("data/imagenet_full_size/*"))]
    for split, copies in (("train", -(-count // len(files))), ("val", 1)):
        for file, label in files:
            (root / split / label).mkdir(parents=True, exist_ok=True)
            for copy in range(copies):
                (root / split / label / f"{copy}-{file.name}").symlink_to(file)
    return f"data.root={root}"


def training_loss(folder):
    """The mean since the last validation but one."""
    return stored(folder)["progress"]["history"][-1]["train/loss"]
