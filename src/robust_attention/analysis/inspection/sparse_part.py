"""Whether RPC's sparse part S is large on corrupted patches, as robust PCA would have it."""

from collections import defaultdict

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from robust_attention.analysis.inspection.looking import Look, on_the_grid
from robust_attention.analysis.mechanisms import removed_by_shrinkage
from robust_attention.analysis.tally import Tally
from robust_attention.attention.rpc import RPC


class SparsePart:
    """Takes each image's AUROC for telling its corrupted patches from the others, and averages over the images."""

    def __init__(self) -> None:
        self._tallies: dict[tuple[int, str], Tally] = defaultdict(Tally)

    def add(self, look: Look, is_corrupted: np.ndarray) -> None:
        """`is_corrupted` is [rows, columns] of the model's patches."""
        for number, layer in enumerate(look.layers):
            if not isinstance(layer.variant, RPC):
                continue
            sizes = {"|S|": removed_by_shrinkage(layer), "|K|": layer.k[0].abs().mean((0, 2))}
            for name, values in sizes.items():
                scores = on_the_grid(layer, values)
                assert scores is not None
                is_known = bool(scores.isfinite().all())
                area = roc_auc_score(is_corrupted.ravel(), scores.flatten().numpy()) if is_known else np.nan
                self._tallies[number, name].add(area)
            self._tallies[number, "shrinkage_share"].add(float((layer.result.statistics or {})["shrinkage_share"]))

    def frame(self) -> pd.DataFrame:
        rows = [
            (*key, summary["mean"], summary["margin"])
            for key, summary in ((key, tally.summary()) for key, tally in self._tallies.items())
        ]
        return pd.DataFrame(rows, columns=["layer", "score", "value", "margin"]).astype(
            {"value": float, "margin": float}
        )
