"""The `export` command."""

import logging
from collections.abc import Sequence
from pathlib import Path

from robust_attention.cli.arguments import parse_arguments
from robust_attention.errors import UserError
from robust_attention.files import remove_partial_files, visible_files, write_text
from robust_attention.runs.weight_source import WeightSource

log = logging.getLogger(__name__)

_USAGE = """usage: robust-attention export CHECKPOINT OUT [weights=raw|ema] [plugins=FILE]

Writes model.safetensors, config.json and a model card with the measured results into the folder OUT.
CHECKPOINT is a run folder or a checkpoint. Both may also be given as checkpoint=... and out=..."""


def main(argv: Sequence[str]) -> None:
    given = parse_arguments(argv, _USAGE, ["checkpoint", "out"], {"weights": "raw", "plugins": []})
    from robust_attention.plugins.loading import load_plugins, source_files
    from robust_attention.report.card import model_card
    from robust_attention.robustness.loaded_checkpoint import LoadedCheckpoint
    from robust_attention.runs.checkpoints import read_checkpoint
    from robust_attention.runs.exports import write_export
    from robust_attention.runs.folder import RunFolder
    from robust_attention.runs.records import ResultStore

    if WeightSource.parse(given["checkpoint"]).is_published:
        raise UserError(f"{given['checkpoint']} is published already; export a run or a checkpoint of ours.")
    load_plugins(given["plugins"])
    loaded, out = LoadedCheckpoint.load(given["checkpoint"], given["weights"]), Path(given["out"]).expanduser()
    assert loaded.file is not None
    weights, checkpoint = loaded.weights, read_checkpoint(loaded.file)
    _require_free(out, weights["hash"])
    stores = ResultStore(loaded.own_folder(Path())), ResultStore(RunFolder(out))
    found = (record for store in stores for record in store.records())
    same = (one for one in found if all(one["weights"].get(key) == weights[key] for key in ("hash", "chosen_by")))
    records = list({str([one["suite"], one["protocol"]]): one for one in same}.values())
    remove_partial_files(out)
    network = loaded.model.network
    files = checkpoint["run"].get("plugin_files")
    if files is None and not loaded.has_edited_source:  # An export, or a run that kept none.
        files = source_files([*(choice.variant for choice in network.plan.choices), type(network)])
    write_export(out, checkpoint, network.state_dict(), weights["kind"], files or {})
    parameters = sum(weight.numel() for weight in loaded.model.parameters())
    plugin = checkpoint["model"].get("plugin") or checkpoint["model"].get("backbone_plugin")
    write_text(out / "README.md", model_card(loaded.run, weights, parameters, records, plugin, has_copy=bool(files)))
    log.info(
        "Exported the %s weights of %s to %s, with %d score(s) on the card.",
        weights["kind"],
        loaded.file,
        out,
        len(records),
    )


def _require_free(out: Path, weights_hash: str) -> None:
    """An export of the same weights is written again, to finish it or to bring its card up to date."""
    from robust_attention.runs.exports import exported_hash

    if any(visible_files(out)) and exported_hash(out) != weights_hash:
        raise UserError(f"{out} holds other files; give a new or empty folder.")
