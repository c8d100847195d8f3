"""The `prepare` command."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from robust_attention.caching import reading_data_once
from robust_attention.cli.arguments import parse_arguments
from robust_attention.distributed.env import usable_cores
from robust_attention.errors import UserError
from robust_attention.files import require_writable
from robust_attention.hashing import digest

_USAGE = """usage: robust-attention prepare DATA OUT [shorter_side=PIXELS] [key=value ...]

Packs labelled images, in any layout that data.root takes, into a few tar files. Stop it at any time; the same command
goes on.

  shorter_side=null     shrink the training images to this; a run records it
  shard_images=10000    in each file
  train_split=train     the splits of DATA
  val_split=null        null: val, validation or valid
  workers=<all cores>"""


def main(argv: Sequence[str]) -> None:
    defaults = {"shorter_side": None, "shard_images": 10_000, "workers": usable_cores()}
    given = parse_arguments(argv, _USAGE, ["data", "out"], defaults | {"train_split": "train", "val_split": None})
    from robust_attention.console import quieten_libraries
    from robust_attention.data.images.prepared import pack
    from robust_attention.data.images.splits import ImageData

    quieten_libraries()
    data = ImageData(root=given["data"], train_split=given["train_split"], val_split=given["val_split"])
    out = Path(given["out"]).expanduser()
    if data.shorter_side is not None:
        raise UserError(f"{given['data']} has been shrunk already; prepare the original images.")
    require_writable(out, "folder")
    with reading_data_once():
        train, validation = data.for_training()
        origin = digest(str(Path(given["data"]).expanduser().resolve()))
        pack({"train": train, "val": validation}, out, origin=origin, **{key: given[key] for key in defaults})
    print(f"To train on it:\n  {shlex.join(['robust-attention', 'train', 'task=imagenet', f'data.root={out}'])}")
