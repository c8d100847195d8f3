"""The `export` command."""

import logging
from collections.abc import Sequence
from pathlib import Path

from robust_attention.cli.words import parse_words
from robust_attention.errors import UserError
from robust_attention.files import remove_partial_files, visible_files, write_text

log = logging.getLogger(__name__)

_USAGE = """usage: robust-attention export CHECKPOINT OUT [weights=raw|ema] [plugins=FILE]

Writes model.safetensors, config.json and a model card with the measured results into the folder OUT.
CHECKPOINT is a run folder or a checkpoint. Both may also be given as checkpoint=... and out=..."""


def main(words: Sequence[str]) -> None:
    given = parse_words(words, _USAGE, ["checkpoint", "out"], {"weights": "raw", "plugins": []})
    from robust_attention.models.checkpoints import names_timm_model, read_checkpoint
    from robust_attention.models.exports import write_export
    from robust_attention.plugins import load_plugins
    from robust_attention.robustness.candidate import Candidate
    from robust_attention.robustness.records import ScoreBook
    from robust_attention.robustness.report.model_card import model_card
    from robust_attention.runs import RunFolder

    if names_timm_model(given["checkpoint"]):
        raise UserError(f"{given['checkpoint']} is published already; export a run or a checkpoint of ours.")
    load_plugins(given["plugins"])
    candidate, out = Candidate.load(given["checkpoint"], given["weights"]), Path(given["out"]).expanduser()
    assert candidate.file is not None
    weights, checkpoint = candidate.weights, read_checkpoint(candidate.file)
    _require_free(out, weights["hash"])
    books = ScoreBook(candidate.own_folder(Path())), ScoreBook(RunFolder(out))
    found = (record for book in books for record in book.records())
    same = (one for one in found if all(one["weights"].get(key) == weights[key] for key in ("hash", "chosen_by")))
    records = list({str([one["suite"], one["protocol"]]): one for one in same}.values())
    remove_partial_files(out)
    write_export(out, checkpoint, candidate.model.network.state_dict(), weights["kind"])
    write_text(out / "README.md", model_card(candidate, records, checkpoint["model"].get("plugin")))
    log.info(
        "Exported the %s weights of %s to %s, with %d score(s) on the card.",
        weights["kind"],
        candidate.file,
        out,
        len(records),
    )


def _require_free(out: Path, weights_hash: str) -> None:
    """An export of the same weights is written again, to finish it or to bring its card up to date."""
    from robust_attention.models.exports import exported_hash

    if any(visible_files(out)) and exported_hash(out) != weights_hash:
        raise UserError(f"{out} holds other files; give a new or empty folder.")
