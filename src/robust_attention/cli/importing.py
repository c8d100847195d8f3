"""The `import` command."""

import logging
from collections.abc import Sequence
from pathlib import Path

from robust_attention.cli.arguments import parse_arguments
from robust_attention.errors import UserError
from robust_attention.files import remove_partial_files, visible_files
from robust_attention.runs.folder import RunFolder
from robust_attention.runs.settings import spell

log = logging.getLogger(__name__)

_USAGE = """usage: robust-attention import CHECKPOINT OUT [classes=FOLDER]

Turns a training checkpoint of the RPC authors' ImageNet code into the run folder OUT, for eval, export, init_from
and load_model. Nothing in the file is run. Both may also be given as checkpoint=... and out=...
For other classes than ImageNet's 1,000, classes= names the folder of class folders that it was trained on."""


def main(argv: Sequence[str]) -> None:
    given = parse_arguments(argv, _USAGE, ["checkpoint", "out"], {"classes": None})
    from robust_attention.data.listing import subfolders
    from robust_attention.models.authors_format import convert
    from robust_attention.runs.checkpoints import write_checkpoint_file

    folder = RunFolder(Path(given["out"]).expanduser())
    if any(visible_files(folder.path)):
        raise UserError(f"{folder.path} holds other files; give a new or empty folder.")
    classes = None if given["classes"] is None else subfolders(Path(str(given["classes"])).expanduser())
    checkpoint = convert(Path(given["checkpoint"]).expanduser(), classes)
    remove_partial_files(folder.last_checkpoint.parent)
    write_checkpoint_file(folder.last_checkpoint, checkpoint)

    model = checkpoint["model"]
    settings = " ".join(f"{key}={spell(value)}" for key, value in model["attention"].items() if key != "backend")
    size = "{depth} layers, {width} wide, {heads} heads, {image_size} px".format(**model["shape"])
    weights = "raw and EMA" if "ema_state_dict" in checkpoint else "raw"
    log.info("Imported the %s weights into %s: %s; %s.", weights, folder.path, size, settings)
    if classes is None and model["classes"][0] == "0":
        log.warning(
            "Its %d classes are only numbered; to name them, import with classes=<its train folder>.",
            len(model["classes"]),
        )
