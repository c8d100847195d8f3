"""Follows the projection loss and the variants' statistics on a few fixed samples, at every validation."""

from contextlib import ExitStack
from typing import Any

from lightning import Callback, LightningModule, Trainer

from robust_attention.analysis.kernel_pca import Values
from robust_attention.analysis.projection import projection_terms
from robust_attention.analysis.recording import Layer, recording

_SAMPLES = 8
_TERMS = ("log10_feature_norm", "log10_output_norm", "log10_short", "log10_full", "explained")


class Diagnostics(Callback):
    """For any Lightning module with our attention layers. `found` has the last validation's figures."""

    def __init__(self) -> None:
        self.found: dict[str, float] = {}
        self._watch = ExitStack()
        self._layers: list[Layer] = []

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if batch_idx == 0 and trainer.is_global_zero:
            self._layers = self._watch.enter_context(recording(pl_module))

    def stop_recording(self) -> None:
        """For a validation step that goes on to run the model on other inputs."""
        self._watch.close()

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self._watch.close()
        # A segmenter runs its layers once for each group of windows.
        first_calls = {id(layer.variant): layer for layer in reversed(self._layers)}
        for number, layer in enumerate(one for one in self._layers if first_calls[id(one.variant)] is one):
            q, k, v = (x[:_SAMPLES].flatten(0, 1).cpu().double() for x in (layer.q, layer.k, layer.values))
            terms = projection_terms(q, k, Values.plain(v))
            figures = {name: terms[name] for name in _TERMS} | (layer.result.statistics or {})
            self.found |= {f"diagnostics/layer{number}/{name}": x.double().mean().item() for name, x in figures.items()}
        self._layers = []

    def on_exception(self, *_: Any) -> None:
        self._watch.close()
