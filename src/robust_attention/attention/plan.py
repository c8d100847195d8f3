"""Which attention each layer of a model gets."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from robust_attention.attention.interface import Site, Variant
from robust_attention.attention.registry import HOST_SETTINGS, variant_class, variant_options
from robust_attention.attention.softmax import Softmax
from robust_attention.errors import UserError
from robust_attention.hashing import digest
from robust_attention.options import as_list, require_flag, require_integer, require_known


class AttentionPlan:
    """The variant `name` in `layers`, and softmax in the others. Unset settings take its defaults."""

    def __init__(
        self,
        depth: int,
        /,
        name: str,
        layers: Sequence[int] | int | str | None = None,
        share_qk: bool | None = None,
        **options: Any,
    ) -> None:
        self.name = name
        self._variant = variant = variant_class(name)
        defaults = variant_options(variant)
        require_known(f"attention={name}", options, [*HOST_SETTINGS[1:], *defaults])
        self.options = {key: _typed_like(defaults[key], value) for key, value in (defaults | options).items()}
        for option, value in self.options.items():
            if value is inspect.Parameter.empty:
                raise UserError(f"attention.{option} has no default; give it a value.")

        self.layers = _layer_indices(variant.default_layers if layers is None else layers, depth)
        self._everywhere = len(self.layers) == depth
        self.share_qk = require_flag("attention.share_qk", variant.default_share_qk if share_qk is None else share_qk)
        if self._everywhere and not self.share_qk and not variant.uses_queries:
            raise UserError(
                f"attention.share_qk=false would change nothing, for {name} uses no queries and is in "
                "every layer; leave it out, or give fewer attention.layers."
            )

    def build(self, site: Site) -> Variant:
        return self._variant(site, **self.options) if site.layer in self.layers else Softmax(site)

    def variants(self, site: Callable[[int], Site]) -> list[Variant]:
        """Building them lets a variant refuse its options or a layer, before there is a model."""
        return [self.build(site(layer)) for layer in self.layers]

    def settings(self) -> dict[str, Any]:
        """Every setting spelled out, in one form, so that equal plans have equal settings."""
        layers = "all" if self._everywhere else self.layers
        return {"name": self.name, "layers": layers, "share_qk": self.share_qk, **self.options}

    def plugin_source(self) -> str | None:
        """A hash of the file of a variant from outside the package, whose code may change between runs."""
        if self._variant.__module__.startswith("robust_attention."):
            return None
        try:
            return digest(Path(inspect.getfile(self._variant)).read_text(encoding="utf-8"), 10)
        except (OSError, TypeError):  # It was typed into a notebook or a shell.
            return "unknown"

    def changed_settings(self) -> dict[str, Any]:
        """The settings that differ from the variant's defaults."""
        variant = self._variant
        usual_layers = self._everywhere if variant.default_layers == "all" else self.layers == [*variant.default_layers]
        defaults = {"share_qk": variant.default_share_qk, **variant_options(variant)}
        changed = {key: value for key, value in self.settings().items() if value != defaults.get(key, value)}
        return changed if usual_layers else {"layers": self.settings()["layers"], **changed}


def _typed_like(default: Any, value: Any) -> Any:
    """`lam=4` and `lam=4.0` are one experiment."""
    return float(value) if type(default) is float and type(value) is int else value


def _layer_indices(layers: Sequence[int] | int | str, depth: int) -> list[int]:
    if layers == "all":
        return list(range(depth))
    if isinstance(layers, str) or not as_list(layers):
        raise UserError(f"attention.layers is {layers!r}; give a list such as [0,1], or all.")
    indices = sorted({require_integer("An entry of attention.layers", i, 0) for i in as_list(layers)})
    if indices[-1] >= depth:
        raise UserError(
            f"attention.layers names layer {indices[-1]}, but the model has {depth} layers; "
            f"choose from 0 to {depth - 1}."
        )
    return indices
